"""The host overheads that a user names: a saved file of them, or traces."""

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
        raise InputError(f"{path} has no operators on the host, so it gives no overheads")
    return found


def _is_saved(path: Path) -> bool:
    try:
        text = read_text(path)
    except InputError:  # a folder, or packed or large, as traces are
        return False
    return bool(re.search(r'"(operators|traces)"\s*:', text)) and '"ph"' not in text
