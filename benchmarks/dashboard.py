"""Times `steplab report` on a synthetic year of 500 cases a night, and its page in chromium."""

import argparse
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import STEPLAB, show
from playwright.sync_api import sync_playwright
from synthetic_nights import fill

PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write(store: Path) -> Path:
    start = time.perf_counter()
    done = subprocess.run([STEPLAB, "report", "--store", store], stdout=subprocess.PIPE, check=True)
    wall, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = used.ru_utime + used.ru_stime
    show("report", f"{wall:.1f} s, {cpu:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MiB", wall < 30)
    page = Path(done.stdout.decode().strip())
    show("page", f"{page.stat().st_size / 1e6:.1f} MB", page.stat().st_size < 10e6)
    return page


def open_page(file: Path, screenshot: Path | None) -> None:
    opens, cases = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            page = browser.new_page(viewport={"width": 1240, "height": 1180})
            start = time.perf_counter()
            page.goto(file.as_uri())
            page.wait_for_selector(".chart svg")
            page.evaluate(PAINTED)
            opens.append(time.perf_counter() - start)
            if screenshot:
                page.screenshot(path=screenshot)
            start = time.perf_counter()
            page.evaluate("location.hash = 'case-1'")
            page.wait_for_selector("dialog .chart svg")
            page.evaluate(PAINTED)
            cases.append(time.perf_counter() - start)
            page.close()
    middle = statistics.median(opens)
    show("opens, with its charts", f"{middle:.2f} s, at worst {max(opens):.2f} s", middle < 2)
    print(f"      a case opens in {statistics.median(cases):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="keep the synthetic store here, and reuse it")
    parser.add_argument("--screenshot", type=Path, help="save the top of the page as a PNG file")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.store or Path(scratch, "store")
        if not folder.exists():
            fill(folder, nights=373, cases=500)  # 365 without its gaps
        open_page(write(folder), given.screenshot)
