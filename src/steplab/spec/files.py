"""Reads a user's text file, however an editor or a shell saved it."""

import codecs
from pathlib import Path

from steplab.spec.errors import InputError

MAX_TEXT_BYTES = 4_000_000


def read_text(path: Path) -> str:
    """The text with plain line ends and no byte-order mark. Raises InputError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES // 10**6} MB")
    text = _decode(data)
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    for encoding in likely_encodings(data):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None


def likely_encodings(data: bytes) -> tuple[str, ...]:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ("utf-32",)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ("utf-16",)
    if b"\0" in data[:2]:  # UTF-16 without its mark, starting with an ASCII character
        return ("utf-16-le" if data[0] else "utf-16-be",)
    return ("utf-8", "cp1252")
