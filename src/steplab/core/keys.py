"""Typed records whose fields double as flags, sweep-file keys and keyword arguments.

A field is declared once, with its reader and its help text. The flag, the sweep-file key and the
keyword argument are all derived from that declaration.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from steplab.core import values
from steplab.core.errors import InputError, unknown


@dataclass(frozen=True)
class Key:
    """How one field is read and explained. Goes in the field's `Annotated` type."""

    read: values.Reader
    help: str
    metavar: str = "N"

    @property
    def is_switch(self) -> bool:
        return self.read is values.boolean

    @property
    def is_table(self) -> bool:
        return self.read in (values.options, values.variables)


def switch(help: str) -> Key:
    """A key that is true or false."""
    return Key(values.boolean, help, "")


def one_of(words: str, help: str) -> Key:
    """A key that takes one of these space-separated words."""
    return Key(values.choice(*words.split()), f"{help} One of: {', '.join(words.split())}.", "NAME")


@cache
def keys_of(record: type) -> dict[str, Key]:
    """The record's keys, in the order of declaration."""
    hints = get_type_hints(record, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def key_name(name: str) -> str:
    """Normalises a key as typed (`Global-Batch`) to its field's name (`global_batch`)."""
    return name.strip().lower().replace("-", "_")


@contextmanager
def at(place: str) -> Iterator[None]:
    """Prefixes any InputError raised inside with `place`, such as a flag or a file and line."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from None


def read_key(record: type, name: str, value: Any) -> Any:
    """Validates one field's value. None gives the default, as do `none` and `auto` for a field
    whose default is None."""
    keys = keys_of(record)
    if name not in keys:
        raise unknown("key", name, keys)
    default = getattr(record(), name)
    if value is None or (default is None and str(value).strip().lower() in ("none", "auto")):
        return default
    return keys[name].read(value)


def read_keys(record: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Validates values for the record's fields. A key whose value is None is left out."""
    clean = {}
    for name, value in given.items():
        with at(name if name in keys_of(record) else ""):
            read = read_key(record, name, value)
        if value is not None:
            clean[name] = read
    return clean
