"""The dynamo dashboard's archive: a folder for each run, listed in `lookup.csv`."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from steplab.core.errors import InputError
from steplab.readers.tables import DELIMITERS, clean, split_rows
from steplab.readers.text import read_text

LOOKUP = "lookup.csv"
MAX_RUNS = 5_000
_FOLDER = re.compile(r"day_(\d{1,3})_(\d\d)_(\d\d)_(\d\d)_")


def listed_folders(lookup: Path, notice: Callable[[str], None]) -> list[Path]:
    """The folders of the performance runs, in the file's order. Raises InputError."""
    listed = dict(_entries(lookup))
    if not listed:
        raise InputError(f"{lookup} has no row in the form day,mode,dtype,directory")
    if len(listed) > MAX_RUNS:
        raise InputError(f"{lookup} is over the limit of {MAX_RUNS:,} runs")
    timed = [lookup.parent / name for name, mode in listed.items() if mode == "performance"]
    unlisted = sorted(p.name for p in lookup.parent.glob("day_*") if p.name not in listed)
    for why, names in (
        ("coverage runs", [name for name, mode in listed.items() if mode == "coverage"]),
        ("folders that are missing", [path.name for path in timed if not path.is_dir()]),
        ("folders that it does not list", unlisted),
    ):
        if names:
            more = f" and {len(names) - 1:,} more" * bool(names[1:])
            notice(f"{lookup}: {why} are left out ({names[0]}{more})")
    return [path for path in timed if path.is_dir()]


def result_files(folder: Path) -> list[Path]:
    """The folder's result CSVs, without the dashboard's summaries or hidden and lock files."""
    named = (p for p in folder.glob("*") if not p.name.startswith((".", "~$")))
    return sorted(p for p in named if re.search(r"_(performance|accuracy)\.csv$", p.name.lower()))


def day_of(folder: Path) -> datetime | None:
    """The date in a folder's name, or None. `lookup.csv` lacks the year. Raises InputError."""
    if not (match := _FOLDER.match(folder.name)):
        return None
    ordinal, first, second, year = map(int, match.groups())
    day = datetime(2000 + year, 1, 1, tzinfo=UTC) + timedelta(ordinal - 1)
    # Month and day may be in either order, so the day of the year gives the date.
    if sorted((day.month, day.day)) != sorted((first, second)) or day.year != 2000 + year:
        raise InputError(
            f"{folder}: day {ordinal} of the year is {day:%Y-%m-%d}, not the date in its name"
        )
    return day


def folder_name(day: datetime, dtype: str, ending: str) -> str:
    return f"day_{day:%j_%m_%d_%y}_performance_{dtype}_{ending}"


def _entries(lookup: Path) -> Iterator[tuple[str, str]]:
    """Each folder's name and mode. A row without either is a title or a header."""
    text = read_text(lookup)
    delimiter = max(DELIMITERS, key=text.count)
    for line, row in split_rows(lookup, text, delimiter):
        cells = [clean(cell) for cell in row]
        modes = [cell.lower() for cell in cells if cell.lower() in ("performance", "coverage")]
        # Only the last part of a path counts, so nothing outside the archive is read.
        parts = (re.split(r"[/\\]", cell.rstrip("/\\"))[-1] for cell in cells)
        names = [part for part in parts if _FOLDER.match(part)]
        if len(names) == len(modes) == 1:
            yield names[0], modes[0]
        elif names or modes:
            raise InputError(
                f"{lookup}, line {line} is not day,mode,dtype,directory, "
                "as in 308,performance,amp,day_308_11_04_22_performance_amp_953"
            )
