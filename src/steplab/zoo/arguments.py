"""Checks a user's `--arg` values against the function that will get them.

A builder's keyword-only parameters are the ones that users may set. Annotating one with a type
from here is all it takes to have its value checked.
"""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from steplab.core import values
from steplab.core.errors import InputError, unknown

Count = Annotated[int, values.whole(1)]
OptionalCount = Annotated[int | None, values.whole(1)]
Flag = Annotated[bool, values.boolean]
Attention = Annotated[str | None, values.choice("eager", "sdpa")]
Rank = Annotated[int, values.whole(0)]


def for_builder(builder: Callable[..., Any], arg: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `arg`, checked and converted for one of the zoo's builders."""
    parameters = inspect.signature(builder).parameters.values()
    _check_names(arg, [p.name for p in parameters if p.kind is p.KEYWORD_ONLY])
    hints = typing.get_type_hints(builder, include_extras=True)
    clean = dict(arg)
    for name, value in arg.items():
        for read in getattr(hints.get(name), "__metadata__", ()):
            try:
                clean[name] = read(value)
            except InputError as error:
                raise InputError(f"argument {name}: {error}") from None
    return clean


def for_function(function: Callable[..., Any], arg: Mapping[str, Any], size: str) -> dict[str, Any]:
    """The keyword arguments for a user's function: `arg`, and the size if it takes one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some functions written in C have no signature.
        return dict(arg)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named if p.kind is not p.POSITIONAL_ONLY]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        _check_names(arg, names)
    given = dict(arg)
    for p in named:
        required = p.default is p.empty
        if p.kind is p.POSITIONAL_ONLY:
            if required:
                raise InputError(f"{p.name!r} is positional-only, but steplab passes keywords")
        elif _takes_size(p) and (required or size == "tiny"):
            given.setdefault("size", size)
        elif required and p.name not in given:
            raise InputError(f"argument {p.name!r} is missing; pass --arg {p.name}=VALUE")
        elif isinstance(given.get(p.name), str):
            given[p.name] = _unquoted(given[p.name], p)
    return given


def _unquoted(text: str, parameter: inspect.Parameter) -> Any:
    """Text such as "64" or "false" as that value, if the parameter takes a number or a boolean."""
    declared = parameter.annotation
    kind = type(parameter.default) if declared is parameter.empty else declared
    value = values.guess(text)
    takes_value = kind in (bool, int, float, "bool", "int", "float")
    return value if takes_value and not isinstance(value, str) else text


def _takes_size(parameter: inspect.Parameter) -> bool:
    """Whether it takes "full" or "tiny". A numeric `size` is a dimension of the model instead."""
    if parameter.name != "size" or parameter.annotation in (int, "int"):
        return False
    return parameter.default is parameter.empty or isinstance(parameter.default, str | None)


def _check_names(arg: Mapping[str, Any], valid: list[str]) -> None:
    for name in arg:
        if not valid:
            raise InputError(f"unknown argument {name!r}; this workload takes none")
        if name not in valid:
            raise unknown("argument", name, valid)
