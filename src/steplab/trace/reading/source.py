"""Reads a trace file, gzipped or not, as blocks of UTF-8, and enforces the size limit."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from isal import isal_zlib

from steplab.core.errors import InputError
from steplab.trace.reading.damage import Damage

MAX_UNPACKED_BYTES = 4 * 10**9
BLOCK_BYTES = 2**19  # a block and its events stay in the processor's cache
_BEST_RATIO = 1032  # of deflate
_SAMPLE_PACKED_BYTES = 2**20  # enough that what gzip reads ahead hardly counts
_SAMPLE_UNPACKED_BYTES = 2**27


def blocks(path: Path, damage: Damage) -> Iterator[bytes]:
    """Raises InputError if the file cannot be read or is too large."""
    try:
        with path.open("rb") as file:
            yield from _as_utf8(_limited(path, _unpacked(path, file, damage)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _unpacked(path: Path, file: io.BufferedReader, damage: Damage) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    if not file.peek(2).startswith(b"\x1f\x8b"):
        if size > MAX_UNPACKED_BYTES:
            raise _too_large(path)
        return iter(lambda: file.read(BLOCK_BYTES), b"")
    if file.seekable() and size * _BEST_RATIO > MAX_UNPACKED_BYTES:
        if _unpacks_too_large(file, size):
            raise _too_large(path)
        file.seek(0)
    return _inflated(file, damage)


def _inflated(file: io.BufferedReader, damage: Damage) -> Iterator[bytes]:
    """ISA-L is five times as fast as zlib, but loses what it unpacked just before a fault.
    So the standard library takes over wherever the file is not one intact gzip member."""
    done = 0
    if file.seekable():
        inflater = isal_zlib.decompressobj(16 + isal_zlib.MAX_WBITS)
        with contextlib.suppress(isal_zlib.error):  # type: ignore[arg-type]
            while not inflater.eof and (packed := inflater.unconsumed_tail or file.read(2**16)):
                if block := inflater.decompress(packed, BLOCK_BYTES):
                    done += len(block)
                    yield block
        if inflater.eof and not inflater.unused_data and not file.read(1):
            return
        file.seek(0)
    yield from _inflated_with_gzip(file, done, damage)


def _inflated_with_gzip(file: io.BufferedReader, skip: int, damage: Damage) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=file) as packed:
            # Unlike read, read1 hands over all that came before a fault.
            while block := packed.read1(BLOCK_BYTES):
                if len(block) > skip:
                    yield block[skip:]
                skip = max(skip - len(block), 0)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        damage.gzip_fault = "cut off" if isinstance(error, EOFError) else "damaged"


def _unpacks_too_large(file: io.BufferedReader, size: int) -> bool:
    """Estimates the unpacked size from the start of the file, and stops once the answer is clear.

    Gzip's own size field is of no use: it wraps at 4 GiB, and a cut-off file has none.
    """
    unpacked = 0
    for block in _inflated(file, Damage()):
        unpacked += len(block)
        expected = unpacked * size / file.tell()
        if expected <= MAX_UNPACKED_BYTES and file.tell() > _SAMPLE_PACKED_BYTES:
            return False
        far_over = unpacked > _SAMPLE_UNPACKED_BYTES and expected > 2 * MAX_UNPACKED_BYTES
        if far_over or unpacked > MAX_UNPACKED_BYTES:
            return True
    return False


def _limited(path: Path, source: Iterator[bytes]) -> Iterator[bytes]:
    total = 0
    for block in source:
        total += len(block)
        if total > MAX_UNPACKED_BYTES:
            raise _too_large(path)
        yield block


def _as_utf8(source: Iterator[bytes]) -> Iterator[bytes]:
    """Chooses the encoding as `json.loads` does. That needs only the first four bytes, so damage
    further on cannot change the choice. UTF-8 is passed on without being decoded, for speed."""
    first = b"".join(itertools.islice(source, 3))  # a block may be shorter than a byte-order mark
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], source)
    texts = codecs.iterdecode(itertools.chain([first], source), encoding, errors="replace")
    return (text.encode() for text in texts)


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit of {MAX_UNPACKED_BYTES / 10**9:g} GB unpacked; "
        "record fewer steps, or record with with_stack=False"
    )
