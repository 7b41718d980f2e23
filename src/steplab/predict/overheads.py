"""Reads the host overheads that --overheads names: a file of overheads, or traces."""

import re
from collections.abc import Callable
from pathlib import Path

from steplab.core.errors import InputError
from steplab.readers.text import read_text
from steplab.sim.hardware.overheads import Overheads, read_overheads
from steplab.trace import analyse_files


def load_overheads(name: str, notice: Callable[[str], None]) -> Overheads:
    """Raises InputError."""
    path = Path(name).expanduser()
    found = read_overheads(path) if _is_saved(path) else analyse_files([path], notice).overheads
    if not found.operators:
        raise InputError(
            f"{path} has no CPU operators to take overheads from; record the trace with "
            "ProfilerActivity.CPU"
        )
    return found


def _is_saved(path: Path) -> bool:
    try:
        text = read_text(path)
    except InputError:  # a folder, or a compressed or very large file: these are traces
        return False
    return bool(re.search(r'"(operators|traces)"\s*:', text)) and '"ph"' not in text
