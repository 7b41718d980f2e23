"""Model lists in PyTorch's formats: a name and a batch on each line."""

import re
from dataclasses import dataclass
from pathlib import Path

from steplab.core import values
from steplab.core.errors import InputError
from steplab.core.keys import at
from steplab.readers.tables import is_sum
from steplab.readers.text import read_text

_HEADER = re.compile(r"(model|name|workload)s?([ _]?name)?", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)\"?#.*|^sep=.$|^```.*")


@dataclass(frozen=True)
class ListedModel:
    name: str
    batch: int | None
    place: str


def read_model_list(name: str) -> list[ListedModel]:
    """Each model once, in the file's order. Raises InputError."""
    found: dict[str, ListedModel] = {}
    for number, line in enumerate(read_text(Path(name).expanduser()).split("\n"), 1):
        cells = _cells(line)
        if not cells or (is_sum(cells[0]) if found else _HEADER.fullmatch(cells[0])):
            continue
        place = f"{name}, line {number}"
        with at(place):
            if len(cells) > 2:
                raise InputError(f"expected a name and a batch, not {line.strip()[:60]!r}")
            batch = values.whole(1)(cells[1].lstrip("0") or "0") if cells[1:] else None
            first = found.setdefault(cells[0], ListedModel(cells[0], batch, place))
            if first.batch != batch:
                raise InputError(f"{first.name} already has another batch, at {first.place}")
    if not found:
        raise InputError(f"{name} lists no model")
    return list(found.values())


def _cells(line: str) -> list[str]:
    line = _COMMENT.sub("", line.replace("\u200b", "").replace("\ufeff", "")).strip()
    cells = re.split(r"[,;\t|]", line) if re.search(r"[,;\t|]", line) else line.split()
    return [text for cell in cells if (text := cell.strip().strip("\"'").strip())]
