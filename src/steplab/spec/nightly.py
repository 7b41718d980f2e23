"""What a night found out about one case, and what is stored about the night itself."""

from typing import Annotated, Any

import msgspec

from steplab.spec import values
from steplab.spec.errors import InputError
from steplab.spec.keys import Key, switch
from steplab.spec.results import BenchResult, CheckResult, ProfileResult, Range, Result


def _command(value: Any) -> str:
    """A list of lines runs until one fails."""
    lines = value if isinstance(value, list | tuple) else [value]
    if not lines or not all(isinstance(line, str) and line.strip() for line in lines):
        raise InputError(f"expected a shell command, or a list of them, not {value!r}")
    return lines[0] if len(lines) == 1 else " && ".join(f"{{ {line}\n}}" for line in lines)


class NightOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What only `nightly` takes. A sweep file may give them at its top."""

    build: Annotated[
        str | None, Key(_command, "A shell command that updates and builds the code.", "COMMAND")
    ] = None
    build_timeout: Annotated[
        float, Key(values.positive, "End the build after this long (default 14400).", "SECONDS")
    ] = 14_400.0
    repository: Annotated[
        str | None,
        Key(values.path_or_name, "Where to build, and read the commit (default: here).", "DIR"),
    ] = None
    coverage: Annotated[bool, switch("Graphs, compile time and memory, without timing.")] = False
    min_effect: Annotated[
        float, Key(values.share, "The smallest change that counts (default 1%).", "SHARE")
    ] = 0.01
    keep_traces: Annotated[
        int | None, Key(values.whole(0), "Delete the traces of all but the last N nights.")
    ] = None
    wait: Annotated[
        int, Key(values.whole(0), "Wait so long for another night (default 21600).", "SECONDS")
    ] = 21_600
    report: Annotated[bool, switch("Write the report (default: yes).")] = True


class Retest(msgspec.Struct, frozen=True, kw_only=True):
    """A fresh alarm, measured again in new processes."""

    metric: str
    """`time`, `speedup`, `memory`, `compile`, or `status` for a new failure."""
    since: str
    """The first run at the new level."""
    confirmed: bool
    values: list[float] = []
    """The first measurement, then the further ones."""
    unsettled: bool = False
    """Whether too few further measurements succeeded to confirm or to refute it."""

    @property
    def stands(self) -> bool:
        return self.confirmed or self.unsettled


class NightlyResult(Result, kw_only=True):
    """Its status is that of the check, unless the timing then failed."""

    suite: str | None = None
    checked: bool = False
    """Whether the check compared the case and found it right. No speed-up counts without."""
    resolution: float | None = None
    step_ms: float | None = None
    step_ci_ms: Range | None = None
    samples_per_s: float | None = None
    control_ms: float | None = None
    """A fixed piece of work, timed in turns with the case: how fast the machine was."""
    waited: float | None = None
    """The share of the timed steps that was spent waiting for a core."""
    speedup: float | None = None
    """Eager's step time over this case's, by alternation. An eager case has none."""
    speedup_ci: Range | None = None
    peak_memory_mb: float | None = None
    memory_ratio: float | None = None
    """Eager's peak memory over this case's: above 1, compiling saves memory."""
    compile_s: float | None = None
    compile_cache: str | None = None
    """`cold`, `cached` or `partly cached`."""
    graphs: int | None = None
    graph_breaks: int | None = None
    captured: float | None = None
    """The share of the forward pass's operators that are inside a graph."""
    retests: list[Retest] = []
    check: CheckResult | None = None
    bench: BenchResult | None = None
    profile: ProfileResult | None = None
    """Its `digest` stays when its traces are pruned."""


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """The command that updated and built the code under test."""

    command: str
    seconds: float
    failure: str | None = None
    output: str = ""
    """Its last lines."""


class NightInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What makes a run a night."""

    sweep: str = ""
    """The sweep's name, with the flags that narrowed it. A case vanishes only within one."""
    coverage: bool = False
    finished: bool = True
    repository: str | None = None
    """The folder of the code under test, where its commits' subjects are looked up."""
    build: Build | None = None
    min_effect: float = 0.01
    """What it was judged by, so that its report says the same whenever it is written."""

    @property
    def failure(self) -> str | None:
        """Why no case ran."""
        return self.build.failure if self.build else None
