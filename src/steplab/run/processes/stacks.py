"""Reads the stacks that faulthandler writes, and finds the user's line in a stack."""

import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from steplab.run.processes import process_tree
from steplab.run.processes.launch_config import STACKS_SIGNAL, LaunchConfig

Frame = tuple[str, int | None]

_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_STANDARD_LIBRARY = f"{Path(re.__file__).parents[1]}/"
_STEPLAB = f"{Path(__file__).parents[2]}/"
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_FRAMEWORK = re.compile(r"-packages/torch/|/torchinductor_|^<(?!ipython|stdin)")
_DUMP_TIMEOUT_S = 1.5


def user_line(frames: Iterable[Frame]) -> str | None:
    """`file:line` of the user's code, else of a model library's. Frames come innermost first."""
    installed = None
    for file, line in frames:
        if file.startswith(_STEPLAB) or _FRAMEWORK.search(file):
            continue
        if _INSTALLED.search(file):
            installed = installed or f"{file}:{line}"
        elif not file.startswith(_STANDARD_LIBRARY):
            return f"{file}:{line}"
    return installed


def crashed_at(dump: str) -> str | None:
    """The user's line in the thread that crashed, else in the main one."""
    current = dump.partition("Current thread")[2].partition("\n\n")[0]
    return user_line(parse(current)) or user_line(main_thread(dump))


def main_thread(dump: str) -> list[Frame]:
    """The main thread's frames, which faulthandler writes last."""
    return parse(dump.rpartition("(most recent call first)")[2])


def parse(text: str) -> list[Frame]:
    return [
        (_ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), file), int(line))
        for file, line in _FRAME.findall(text)
    ]


def _read(config: LaunchConfig, rank: int) -> str:
    try:
        return config.stacks_file(rank).read_text(errors="replace")
    except OSError:
        return ""


def of_crash(config: LaunchConfig, rank: int) -> str:
    """What a rank wrote as it died. Its forks write to the same file, so take the last."""
    _, start, rest = _read(config, rank).rpartition("Fatal Python error")
    return start + rest.partition("\nExtension modules:")[0] if start else ""


def of_living(config: LaunchConfig, ranks: Mapping[int, process_tree.Process]) -> dict[int, str]:
    """Asks the ranks where they are. One that is stopped or blocks signals gives nothing."""
    known = {rank: len(_read(config, rank)) for rank in ranks}
    for process in ranks.values():
        process_tree.send_signal(process, STACKS_SIGNAL)
    dumps = dict.fromkeys(ranks, "")
    deadline = time.monotonic() + _DUMP_TIMEOUT_S
    while time.monotonic() < deadline:
        time.sleep(0.03)
        earlier, dumps = dumps, {rank: _read(config, rank)[known[rank] :] for rank in ranks}
        if dumps == earlier and all(dumps.values()):
            break
    return dumps
