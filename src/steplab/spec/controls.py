"""How cases are run, as opposed to what they are."""

from typing import Annotated

import msgspec

from steplab.spec import values
from steplab.spec.keys import Key, switch

COMPOSE_ABOVE = 32


class Controls(msgspec.Struct, frozen=True, kw_only=True):
    """Settings of a whole run. A sweep file may give them at its top."""

    steps: Annotated[
        int | None, Key(values.whole(1), "Timed steps (default: until the interval is tight).")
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
