"""How cases are run, as opposed to what they are."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Annotated, Any

import msgspec

from steplab.core import secrets, values
from steplab.core.keys import Key, keys_of, one_of, switch
from steplab.core.slurm_options import read_slurm
from steplab.core.values import name_pattern

COMPOSE_ABOVE = 32
COMM_PATTERN_HELP = "Count kernels, operators and annotations that match as communication too."
LAUNCHERS = {"local": "steplab.run.executors.local", "slurm": "steplab.run.executors.slurm"}
"""Each value of `--launcher`, and the module whose `site` function sets it up. Only the chosen one
is imported, so that a plain run starts fast."""


def _finding_kinds(value: Any) -> tuple[str, ...]:
    """The kinds are listed beside the code that finds them."""
    return resolve_name("steplab.check.findings:read_kinds")(value)


class Controls(msgspec.Struct, frozen=True, kw_only=True):
    """Settings of a whole run. A sweep file may give them at its top."""

    steps: Annotated[
        int | None,
        Key(
            values.whole(1), "Steps to time (until the interval is tight), check (2) or record (5)."
        ),
    ] = None
    warmup: Annotated[
        int | None, Key(values.whole(0), "Untimed steps first (default: until they settle).")
    ] = None
    budget: Annotated[
        float | None,
        Key(
            values.positive,
            "Sample a case for at most this long (10; 60 in a comparison).",
            "SECONDS",
        ),
    ] = None
    interval: Annotated[
        float, Key(values.positive, "The ± that counts as tight (default 2).", "PERCENT")
    ] = 2.0
    compose: Annotated[
        bool | None,
        switch(f"Compose a step from a few micro-batches (default: above {COMPOSE_ABOVE})."),
    ] = None
    peak_tflops: Annotated[
        float | None, Key(values.positive, "One device's peak, for utilisation.", "X")
    ] = None
    timeout: Annotated[
        float, Key(values.positive, "End a case after this long (default 3600).", "SECONDS")
    ] = 3600.0
    memory_limit: Annotated[
        int | None, Key(values.byte_size, "Memory allowed to each rank, such as 4GB.", "SIZE")
    ] = None
    oversubscribe: Annotated[
        bool, switch("Run cases that want more cores or GPUs than there are.")
    ] = False
    launcher: Annotated[
        str | None,
        one_of(
            " ".join(LAUNCHERS), "Where cases run (default: here, or in the allocation around us)."
        ),
    ] = None
    slurm: Annotated[
        dict[str, Any],
        Key(read_slurm, "An option of the jobs, such as partition=gpu; repeatable.", "KEY=VALUE"),
    ] = {}
    parallel: Annotated[
        int, Key(values.whole(1), "Run so many cases at once, each on its own GPUs and cores.")
    ] = 1
    with_stack: Annotated[
        bool, switch("Also record Python's calls, which slows the step much more.")
    ] = False
    comm_pattern: Annotated[str | None, Key(name_pattern, COMM_PATTERN_HELP, "REGEX")] = None
    rule: Annotated[
        str, one_of("steplab pytorch", "Whose rule gives the verdict (default steplab).")
    ] = "steplab"
    reference: Annotated[
        str | None, one_of("fp64 fp32", "The reference's precision (default: fp64 if it fits).")
    ] = None
    second_shape: Annotated[
        bool, switch("Also check a step with one more sample, and count recompiles.")
    ] = False
    strict: Annotated[bool, switch("Count a warning as wrong.")] = False
    allow: Annotated[
        tuple[str, ...],
        Key(_finding_kinds, "Drop a kind of finding, such as updates-lost; repeatable.", "KIND"),
    ] = ()
    overheads: Annotated[
        str | None,
        Key(values.path_or_name, "Take the host's overheads from a trace or a saved file.", "FILE"),
    ] = None
    time_operators: Annotated[
        bool, switch("On this machine, time the operators that are new (default: yes).")
    ] = True
    explain: Annotated[bool, switch("List the cost of each operator.")] = False
    validate: Annotated[bool, switch("Also measure each case here, and give the errors.")] = False

    def public(self) -> "Controls":
        """As they may be stored."""
        table = secrets.hide(self.slurm)
        if "setup" in table:
            table["setup"] = list(map(secrets.hide_in_shell, table["setup"]))
        return msgspec.structs.replace(self, slurm=table)


_TIMING = ("warmup", "budget", "interval", "compose", "peak_tflops")
_PLACES = ("launcher", "slurm", "parallel")
CHECKING = ("rule", "reference", "second_shape", "strict", "allow")
"""The controls that set the standard of a check."""
_ONLY = {
    "bench": (*_TIMING, *_PLACES),
    "profile": ("warmup", "with_stack", "comm_pattern", *_PLACES),
    "predict": (*_TIMING, "overheads", "time_operators", "explain", "validate"),
    "plan": (*_TIMING, "overheads", "time_operators"),
    "nightly": (*_TIMING, *CHECKING, "launcher", "slurm"),
    "check": (*CHECKING, *_PLACES),
    "bisect": ("warmup", "budget", "compose", *CHECKING),
}


def layered(command: str, under: Mapping[str, Any], over: Mapping[str, Any]) -> Controls:
    """The controls of `over`, then those of `under`. A table is overridden entry by entry."""
    keys = {**under, **over, "slurm": under.get("slurm", {}) | over.get("slurm", {})}
    elsewhere = set(_PLACES) - set(keys_for(command))
    return Controls(**{name: value for name, value in keys.items() if name not in elsewhere})


def keys_for(command: str) -> dict[str, Key]:
    """The controls that a command takes. A sweep file may hold those of any command."""
    others = {key for keys in _ONLY.values() for key in keys} - set(_ONLY.get(command, ()))
    return {name: key for name, key in keys_of(Controls).items() if name not in others}
