"""Keeps credentials out of everything that is stored or printed."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from steplab.spec.case import Case

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|api_?key|cookie)(?![a-z])"
    r"|(?<![a-z])(key|auth|pass|pwd|pat|dsn|webhook)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"(?<=://)[^/\s@]+(?=@)"  # the user and password of an address
    r"|(?<=[?&])(?:\w*(?:token|key|secret|signature|sig|password))=[^&\s]+"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|sk-[\w-]{20,}|AKIA\w{16})",
    re.IGNORECASE,
)
_SHORTEST = 6  # scrubbing a shorter value from text would mangle ordinary words and numbers


def hide(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table without values that are, by their name or their look, credentials."""
    return {name: _hidden(name, value) for name, value in table.items()}


def _hidden(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return hide(value)
    if isinstance(value, list):
        return [_hidden(name, item) for item in value]
    if not isinstance(value, str):
        return value
    return HIDDEN if _SECRET_NAME.search(name) else _SECRET_VALUE.sub(HIDDEN, value)


def public(case: Case) -> Case:
    """The case as it may be stored and shown."""
    if not (case.arg or case.against or case.setup.env or case.setup.compile_options):
        return case
    setup = replace(
        case.setup, env=hide(case.setup.env), compile_options=hide(case.setup.compile_options)
    )
    return replace(case, setup=setup, arg=hide(case.arg), against=hide(case.against))


def scrub(text: str, *tables: Mapping[str, Any]) -> str:
    """Error text without the tables' secret values, which exceptions like to quote."""
    for table in tables:
        for name, value in table.items():
            secret = isinstance(value, str) and name != "PWD" and _SECRET_NAME.search(name)
            if secret and len(value) >= _SHORTEST:
                text = text.replace(value, HIDDEN)
    return _SECRET_VALUE.sub(HIDDEN, text)
