"""Times reading a synthetic year of 500 cases a night, with every summary and every change."""

import argparse
import tempfile
import time
from pathlib import Path

from common import show
from synthetic_nights import fill

from steplab.history.changes import changes
from steplab.history.series import load_history
from steplab.history.summaries import summaries
from steplab.store.store import Store


def read(folder: Path) -> None:
    start, marks = time.perf_counter(), [time.process_time()]
    with Store(folder) as store:
        history = load_history(store)
        marks.append(time.process_time())
        for night in range(len(history.nights)):
            summaries(history, night)
        marks.append(time.process_time())
        found = changes(store, history)
        marks.append(time.process_time())
    wall = time.perf_counter() - start
    show(f"{int((history.status > 0).sum()):,} results", f"{wall:.1f} s", wall < 12)
    for name, began, ended in zip(("load", "summaries", "changes"), marks, marks[1:], strict=False):
        print(f"      {name}: {ended - began:.1f} s of CPU")
    print(
        f"      {len(found)} changes, of which {sum(each.failing for each in found)} fail the job"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="keep the synthetic store here, and reuse it")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().store or Path(scratch, "store")
        if not folder.exists():
            began = time.process_time()
            fill(folder, nights=373, cases=500)  # 365 without its gaps
            print(f"      writing it took {time.process_time() - began:.0f} s of CPU")
        read(folder)
