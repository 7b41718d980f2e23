"""Turns the text of a case command's flags into a Request."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steplab.cli.flags import flag
from steplab.core import values
from steplab.core.controls import Controls
from steplab.core.errors import InputError
from steplab.core.keys import at, keys_of, read_key
from steplab.core.setup import Setup
from steplab.core.user_code import is_python_file
from steplab.run.cases.matrix import Matrix, against_pair
from steplab.run.cases.request import Request
from steplab.run.cases.selection_keys import SELECTION_KEYS, ModelShard, paths
from steplab.zoo import catalogue


def read_request(flags: dict[str, Any]) -> Request:
    """The request that the flags of a CaseCommand make. Raises InputError."""
    given = read_matrix(flags)
    controls = {}
    for name in keys_of(Controls):
        if flags.get(name):
            with at(flag(name)):
                controls[name] = read_key(Controls, name, _control_value(name, flags[name]))
    with at("--policy"):
        policy = paths(flags["policy"]) if flags["policy"] else []
    return Request(
        given=given,
        controls=controls,
        sweep=flags["sweep"],
        policy=policy,
        fast=flags["fast"],
        part=read_part(flags),
        store=flags["store"],
        dry_run=flags["dry_run"],
        resume=flags["resume"],
        detach=flags.get("detach", False),
    )


def sweep_and_workloads(flags: dict[str, Any]) -> dict[str, Any]:
    """Sorts the positional arguments into a sweep and workloads, since both are accepted there."""
    names = flags["workloads"]
    sweeps = [name for name in names if not all(map(_is_workload, name.split(",")))]
    workloads = [name for name in names if name not in sweeps]
    sweeps += filter(None, [flags["sweep"]])
    others = (flags[name] for name in ("command", "suite", "models"))
    if sweeps[1:] or not (sweeps or workloads or any(others)):
        raise InputError(
            "name one sweep (a TOML file, nightly or nightly-quick), or workloads, or a command "
            "after --"
        )
    return {"workloads": workloads, "sweep": next(iter(sweeps), None)}


def _is_workload(name: str) -> bool:
    if name.lower().endswith(".toml") or Path(name).is_file():
        return is_python_file(name)
    return ":" in name or name in catalogue.entries()


def read_matrix(flags: dict[str, Any]) -> Matrix:
    given: dict[str, Any] = {name: flags[name] for name in SELECTION_KEYS if flags[name]}
    if flags.get("workloads"):
        given["workload"] = [n for typed in flags["workloads"] for n in typed.split(",") if n]
    if flags.get("command"):
        given["command"] = flags["command"]
    read = _script_value if flags.get("command") else values.guess
    for name in ("size", "arg", "against", "hardware", *keys_of(Setup)):
        if flags.get(name):
            with at(flag(name)):
                given[name] = _value(name, flags[name], read)
    return Matrix.read(given, lambda key: "" if key in ("workload", "command") else flag(key))


def _script_value(text: str) -> Any:
    """Scripts differ in how they spell true and false, so those reach them as they were typed."""
    value = values.guess(text)
    keeps_text = isinstance(value, bool) or bool(re.fullmatch(r"\d+\.\d+0", text))
    return text.strip() if keeps_text and str(value) != text else value


def read_part(flags: dict[str, Any]) -> ModelShard:
    with at("--part"):
        return ModelShard.read(flags["part"])


def _value(name: str, typed: Sequence[str], read: values.Reader) -> Any:
    """A flag that is given twice adds to its list or its table."""
    if name == "against":
        return dict(against_pair(text, read) for text in typed)
    if name == "env":
        return dict(values.pair(text) for text in typed)  # commas are part of the value
    if name == "arg" or (name in keys_of(Setup) and keys_of(Setup)[name].is_table):
        table: dict[str, list[Any]] = {}
        for entry, items in (pair for text in typed for pair in _entries(text, read)):
            table.setdefault(entry, []).extend(items)
        return table
    return ",".join(typed)


def _control_value(name: str, typed: Sequence[str]) -> Any:
    if name == "slurm":
        return _slurm_table(typed)
    if name == "price":
        return ",".join(typed)
    return typed if name == "allow" else typed[-1]


def _slurm_table(typed: Sequence[str]) -> dict[str, Any]:
    """Each `setup=LINE` adds a line, and `options.NAME=VALUE` an option of sbatch."""
    table: dict[str, Any] = {}
    for name, value in map(values.pair, typed):
        if name == "setup":
            table.setdefault(name, []).append(value)
        elif name.startswith("options."):
            table.setdefault("options", {})[name.partition(".")[2]] = value or True
        else:
            table[name] = value
    return table


def _entries(text: str, read: values.Reader) -> list[tuple[str, list[Any]]]:
    """Parses `width=64,128`, `sizes=[8,8]` (one value), `a=1,b=2` or a JSON object."""
    if text.lstrip().startswith("{"):
        return [(entry, [item]) for entry, item in _json(text).items()]
    entry, rest = values.pair(text)
    if rest.lstrip().startswith(("[", "{", '"')):
        return [(entry, [_json(rest)])]
    entries: list[tuple[str, list[Any]]] = [(entry, [])]
    for word in rest.split(","):
        if "=" in word and entries[-1][1]:
            entry, word = values.pair(word)
            entries.append((entry, []))
        entries[-1][1].append(read(word))
    return entries


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{text!r} is not valid JSON: {error}") from None
