"""Reads a user's text file, however an editor or a shell saved it."""

import re
import tomllib
from pathlib import Path
from typing import Any

from steplab.core.errors import InputError

MAX_TEXT_BYTES = 4_000_000
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet would take a log with many colour codes, or a short file with Ctrl-Z, for binary data.
_BLANK_CONTROLS = bytes.maketrans(b"\a\b\x1a\x1b", b"    ")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The file's text, with Unix line ends and no byte-order mark. Raises InputError."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {limit // 10**6} MB")
    try:
        text = _decode(data)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text in an encoding that steplab reads; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    import chardet  # here, so that only the commands that read a file pay for the import

    found = chardet.detect(
        data.translate(_BLANK_CONTROLS), max_bytes=len(data) + 1, include_encodings=_ENCODINGS
    )
    return data.decode(found["encoding"]) if found["encoding"] else None


def parse_toml(text: str, name: str) -> dict[str, Any]:
    """Raises InputError, with advice on the line at fault."""
    # Text pasted from a web page is indented with no-break spaces, which TOML refuses.
    text = text.replace("\u00a0", " ")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    except ValueError as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1].strip()[:80] if number else ""
        raise InputError(f"{name} is not valid TOML: {error}{_advice(line)}") from None


def _advice(line: str) -> str:
    hints = {
        "^(```|~~~)": "remove the lines of the Markdown code fence",
        "[\u201c\u201d\u2018\u2019]": "use straight quotes",
        r'".*\\': "write / in paths, or put the path in 'single quotes'",
        r"=.*\b(True|False|TRUE|FALSE)\b": "write true and false in lower case",
        r"=[\s\[]*[A-Za-z]|=\s*\d+\s*[A-Za-z]": 'put text in "quotes"',
    }
    hint = next((f"; {hint}" for pattern, hint in hints.items() if re.search(pattern, line)), "")
    return f": {line}{hint}" if line else ""
