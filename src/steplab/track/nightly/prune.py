"""Deletes the profiler traces of old nights. Their figures and per-operator times are kept."""

import shutil

from steplab.store.store import Store


def prune(store: Store, keep: int) -> int:
    """Keeps the traces of each sweep's last `keep` nights. Returns how many bytes it freed."""
    freed, seen = 0, dict[str, int]()
    for run, info in reversed(store.nights().items()):
        folder = store.folder / "runs" / run
        traces = [path for path in folder.glob("*/") if path.is_dir() and not path.is_symlink()]
        if not traces:
            continue
        seen[info.sweep] = seen.get(info.sweep, 0) + 1
        if seen[info.sweep] > keep:
            store.forget_traces(run)
            for path in traces:
                freed += sum(file.stat().st_size for file in path.glob("*"))
                shutil.rmtree(path, ignore_errors=True)
    return freed
