"""How cases are run, as opposed to what they are."""

from typing import Annotated

import msgspec

from steplab.spec import values
from steplab.spec.keys import Key, keys_of, one_of, switch

COMPOSE_ABOVE = 32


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
    with_stack: Annotated[
        bool, switch("Also record Python's calls, which slows the step much more.")
    ] = False
    rule: Annotated[
        str, one_of("steplab pytorch", "Whose rule gives the verdict (default steplab).")
    ] = "steplab"
    reference: Annotated[
        str | None, one_of("fp64 fp32", "The reference's precision (default: fp64 if it fits).")
    ] = None
    second_shape: Annotated[
        bool, switch("Also check a step with one more sample, and count recompiles.")
    ] = False
    overheads: Annotated[
        str | None,
        Key(values.path_or_name, "Take the host's overheads from a trace or a saved file.", "FILE"),
    ] = None
    time_operators: Annotated[
        bool, switch("On this machine, time the operators that are new (default: yes).")
    ] = True
    explain: Annotated[bool, switch("List the cost of each operator.")] = False
    validate: Annotated[bool, switch("Also measure each case here, and give the errors.")] = False


_TIMING = ("warmup", "budget", "interval", "compose", "peak_tflops")
_ONLY = {
    "bench": _TIMING,
    "profile": ("warmup", "with_stack"),
    "predict": (*_TIMING, "overheads", "time_operators", "explain", "validate"),
    "plan": (*_TIMING, "overheads", "time_operators"),
    "nightly": (*_TIMING, "rule", "reference", "second_shape"),
    "check": ("rule", "reference", "second_shape"),
    "bisect": ("warmup", "budget", "compose", "rule", "reference", "second_shape"),
}


def keys_for(command: str) -> dict[str, Key]:
    """The controls that a command takes. A sweep file may hold those of any command."""
    others = {key for keys in _ONLY.values() for key in keys} - set(_ONLY.get(command, ()))
    return {name: key for name, key in keys_of(Controls).items() if name not in others}
