"""Prints a validation's results, and with --write saves them.

A summary table goes between its two markers in docs/validation.md, the rows of the single cases go
to a CSV file in docs/validation/, and the error ranges that `predict` quotes go to errors.json.
"""

import csv
import re
from pathlib import Path

import msgspec
import numpy as np

from steplab.predict.kernels import errors
from steplab.sim.hardware.profile import ErrorRange

DOCS = Path(__file__).resolve().parents[2] / "docs"


class Output:
    def __init__(self, write):
        self._write = write

    def summary(self, name, text):
        print(f"{name}\n{text}\n", flush=True)
        if self._write:
            page = DOCS / "validation.md"
            start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
            before, _, after = re.split(f"{start}(.*){end}", page.read_text("utf-8"), flags=re.S)
            page.write_text(f"{before}{start}\n{text}\n{end}{after}", "utf-8")

    def cases(self, name, header, rows):
        """`header` has the names of the columns, with spaces between them."""
        if self._write:
            with (DOCS / "validation" / f"{name}.csv").open("w", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows([header.split(), *rows])

    def error_range(self, kind, case_errors, basis):
        """From the 5th to the 95th percentile of measured over predicted, rounded outwards."""
        if not self._write:
            return
        ratios = 1 / (1 + np.array(case_errors))
        low = min(np.floor(np.quantile(ratios, 0.05, method="lower") * 100) / 100, 1)
        high = max(np.ceil(np.quantile(ratios, 0.95, method="higher") * 100) / 100, 1)
        found = ErrorRange(float(low), float(high), len(ratios), basis.format(len(ratios)))
        ranges = msgspec.json.decode(errors.FILE.read_bytes()) | {kind: found}
        encoded = msgspec.json.encode(ranges, order="deterministic")
        errors.FILE.write_bytes(msgspec.json.format(encoded, indent=1) + b"\n")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def signed(error):
    return f"{error:+.0%}".replace("-", "−") if abs(error) >= 0.005 else "0%"


def mean(case_errors):
    """The mean absolute error, for a table."""
    return f"{np.mean(np.abs(case_errors)):.1%}"


def percent(error):
    """For a CSV file: a whole number, or an empty cell for None."""
    return "" if error is None else round(100 * error)
