"""The `[slurm]` table of a sweep: how its cases become jobs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from steplab.core import values
from steplab.core.errors import InputError
from steplab.core.keys import Key, key_name, read_keys, switch

_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,7})(?::(\d\d?))?(?::(\d\d?))?", re.ASCII)
_WITH_UNIT = re.compile(r"(\d{1,7}(?:\.\d+)?) ?(m|min|h|d)", re.ASCII)
_OPTION = re.compile(r"[a-z][a-z-]*")
# The sbatch options that steplab sets itself, to find its jobs, read their output, size them and
# retry them.
RESERVED = {
    *("job-name", "output", "error", "nodes", "ntasks", "ntasks-per-node", "cpus-per-task"),
    *("array", "requeue", "wait", "wrap", "chdir", "time", "clusters", "partition"),
}


def minutes(value: Any) -> int:
    """Parses minutes, `2h`, or one of Slurm's time formats, such as `1:30:00` and `2-12`."""
    text = str(value).strip().lower()
    total = 0.0
    if match := _WITH_UNIT.fullmatch(text):
        total = float(match[1]) * {"h": 60, "d": 1440}.get(match[2], 1)
    elif match := _TIME.fullmatch(text):
        days, first, second, third = (int(part or 0) for part in match.groups())
        if match[1] or match[4]:
            total = days * 1440 + first * 60 + second + third / 60
        else:
            total = first + second / 60
    if total <= 0:
        raise InputError(f"expected minutes, or a time such as 2h or 1:30:00, not {value!r}")
    return int(-(-total // 1))


def _word(value: Any) -> str:
    """Text without line breaks, since it goes on one line of a batch script."""
    text = values.text(str(value) if type(value) is int else value)
    if not text.isprintable():
        raise InputError(f"expected one line of text, not {value!r}")
    return text


def _lines(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [line for item in items for line in values.text(item).splitlines()]


def _sbatch_options(value: Any) -> dict[str, str | bool]:
    options = {
        name.lstrip("-").replace("_", "-"): item if isinstance(item, bool) else _word(item)
        for name, item in values.options(value).items()
    }
    for name in options:
        if name in RESERVED:
            instead = f"; give {name} outside options" * (name in SlurmOptions.__struct_fields__)
            raise InputError(f"steplab sets sbatch's --{name} itself{instead}")
        if not _OPTION.fullmatch(name):
            raise InputError(f"{name!r} is not the name of a long sbatch option, such as mail-type")
    return {name: item for name, item in options.items() if item is not False}


class SlurmOptions(msgspec.Struct, frozen=True, kw_only=True):
    partition: Annotated[str | None, Key(_word, "Default: the cluster's.")] = None
    account: Annotated[str | None, Key(_word, "The account to charge.")] = None
    qos: Annotated[str | None, Key(_word, "The quality of service.")] = None
    constraint: Annotated[str | None, Key(_word, "Features that the nodes must have.")] = None
    time: Annotated[int | None, Key(minutes, "A job's time limit.")] = None
    mem: Annotated[str | None, Key(_word, "Memory on each node, as Slurm writes it.")] = None
    exclusive: Annotated[bool, switch("Share no node with other jobs.")] = False
    setup: Annotated[list[str], Key(_lines, "Shell lines that each job runs first.")] = []
    options: Annotated[
        dict[str, str | bool], Key(_sbatch_options, "Further options of sbatch.")
    ] = {}
    cpus_per_node: Annotated[int | None, Key(values.whole(1), "Default: all of a node.")] = None
    gpus_per_node: Annotated[int | None, Key(values.whole(0), "Default: all of a node.")] = None
    cases_per_job: Annotated[int, Key(values.whole(1), "Cases that share a job.")] = 8
    max_jobs: Annotated[int, Key(values.whole(1), "Jobs in the queue at once.")] = 64
    retries: Annotated[int, Key(values.whole(0), "Retries of a case whose job was lost.")] = 2


def read_slurm(value: Any) -> dict[str, Any]:
    """Validates the keys of SlurmOptions that were given."""
    if not isinstance(value, Mapping):
        raise InputError(f"expected a [slurm] table, not {value!r}")
    return read_keys(SlurmOptions, {key_name(str(name)): item for name, item in value.items()})
