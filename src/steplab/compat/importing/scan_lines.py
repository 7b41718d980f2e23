"""Reads the BERT scan's throughput lines, from its logs or from the output of `grep -H`."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from steplab.core.errors import InputError
from steplab.readers.numbers import read_numbers
from steplab.readers.tables import Cell
from steplab.readers.text import read_text

MAX_BYTES = 100_000_000
_MARK = re.compile(r"training\s+throughput\s+phase", re.IGNORECASE)
_FIGURE = re.compile(r"\s*([12])\s*:(.*?)sequences\s*/\s*second", re.IGNORECASE)
_LOG = re.compile(r"(fp16|fp32)_g(\d{1,6})_phase1b(\d{1,6})_phase2b(\d{1,6})", re.IGNORECASE)
_LONGEST_LINE = 2_000


class Throughput(NamedTuple):
    precision: str
    gpus: int
    phase: int
    batch: int
    per_second: float
    """Zero for a launch that failed."""


def read_throughputs(path: Path, decimal: str | None) -> list[Throughput]:
    """Empty if the file has no such line. Raises InputError."""
    launches, cells = [], []
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        if not (mark := _MARK.search(line)):
            continue
        prefix = line[max(0, mark.start() - _LONGEST_LINE) : mark.start()]
        if prefix.lstrip().startswith("+"):  # `set -x` echoing the command that prints the line
            continue
        if not (figure := _FIGURE.match(line[mark.end() : mark.end() + _LONGEST_LINE])):
            raise InputError(f"{path}, line {number} does not end in `phase1: X sequences/second`")
        launches.append(_launch(path, number, prefix, int(figure[1])))
        cells.append(Cell(number, figure[2].strip()))
    found = []
    try:
        numbers = read_numbers(cells, ",", decimal)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    for launch, cell, (value, unit) in zip(launches, cells, numbers, strict=True):
        if unit or value < 0 or 0 < value < 1e-9:
            raise InputError(f"{path}, line {cell.line}: {cell.text!r} is not a throughput")
        found.append(Throughput(*launch, 0.0 if math.isnan(value) else value))
    return found


def _launch(path: Path, number: int, prefix: str, phase: int) -> tuple[str, int, int, int]:
    names = _LOG.findall(prefix) or _LOG.findall(str(path.absolute()))
    if not names or not all(map(int, names[-1][1:])):
        raise InputError(
            f"{path}, line {number} lacks its log's name, as in fp16_g4_phase1b64_phase2b8; "
            "gather the lines with grep -H"
        )
    precision, gpus, *batches = names[-1]
    return precision.lower(), int(gpus), phase, int(batches[phase - 1])
