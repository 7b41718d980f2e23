"""Keeps credentials out of everything that is stored or printed."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from steplab.core.case import Case

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|apikey|cookie|authorization)(?![a-z])"
    r"|(?<![a-z])(key|auth|bearer|pass|pwd|pat|dsn|webhook)(?![a-z])"
)
_MAY_BE_A_NUMBER = re.compile(r"password|passwd|passphrase|secret")  # unlike max_token or key_dim
_SECRET_VALUE = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # the user and password of an address
    r"|(?<=[?&])(?:\w*(?:token|key|secret|signature|sig|password))=[^&\s]+"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|sk-[\w-]{20,}|AKIA\w{16})",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""([\w-]+)=("[^"]*"|'[^']*'|\S+)""")
_SHORTEST = 6  # scrubbing a shorter value from text would mangle ordinary words and numbers


def hide(table: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that hides each value whose name or form suggests a credential."""
    return {name: _hidden(name, value) for name, value in table.items()}


def _hidden(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return hide(value)
    if isinstance(value, list):
        return [_hidden(name, item) for item in value]
    if _is_secret(name, value):
        return HIDDEN
    return _SECRET_VALUE.sub(HIDDEN, value) if isinstance(value, str) else value


def _is_secret(name: str, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if isinstance(value, str):
        return name != "PWD" and bool(_SECRET_NAME.search(words))
    return type(value) in (int, float) and bool(_MAY_BE_A_NUMBER.search(words))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(name, item)
    else:
        yield name, value


def public(case: Case) -> Case:
    """A copy of the case without secrets, which is safe to store and print."""
    if not (case.arg or case.against or case.setup.env or case.setup.compile_options):
        return case
    setup = replace(
        case.setup, env=hide(case.setup.env), compile_options=hide(case.setup.compile_options)
    )
    return replace(case, setup=setup, arg=hide(case.arg), against=hide(case.against))


def hide_in_shell(line: str) -> str:
    """A line of a script without the credentials that it assigns or quotes."""

    def hidden(match: re.Match[str]) -> str:
        literal = not match[2].strip("'\"").startswith(("$", "`"))
        return f"{match[1]}={HIDDEN}" if literal and _is_secret(match[1], match[2]) else match[0]

    return _SECRET_VALUE.sub(HIDDEN, _ASSIGNMENT.sub(hidden, line))


def known_secrets(case: Case) -> list[str]:
    """The secret values that a worker of this case can see."""
    tables = [os.environ, case.setup.env, case.setup.compile_options, case.arg, case.against]
    found = (str(value) for name, value in _leaves("", tables) if _is_secret(name, value))
    return [value for value in found if len(value) >= _SHORTEST]


def scrub(text: str, known: Sequence[str]) -> str:
    """Hides secret values in text. Exceptions and logs often quote them."""
    for value in known:
        text = text.replace(value, HIDDEN)
    return _SECRET_VALUE.sub(HIDDEN, text)


def scrub_file(path: Path, known: Sequence[str]) -> None:
    """Hides secret values in a log, line by line. If the disk is full, it is left unchanged."""
    clean = path.with_suffix(".clean")
    verbatim: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    try:
        with path.open(**verbatim) as source, clean.open("w", **verbatim) as target:
            target.writelines(scrub(line, known) for line in source)
        clean.replace(path)
    except OSError:
        clean.unlink(missing_ok=True)
