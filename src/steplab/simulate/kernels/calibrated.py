"""The costs of one case on a CPU that `steplab calibrate` has measured."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from steplab.simulate.kernels.costs import Cost, Costs, signature
from steplab.simulate.kernels.heap import Heap
from steplab.simulate.kernels.neighbours import Neighbours
from steplab.spec import overheads
from steplab.spec.hardware import Part, Profile
from steplab.spec.operators import Operator
from steplab.spec.processor import Rates
from steplab.spec.recording import Recording
from steplab.spec.setup import Setup

_PARALLEL = 0.85  # of an operator's time, where the profile has only other numbers of threads


class CpuCosts(Costs):
    """`timed` has the microseconds of operators that were timed with the case's threads, and
    `idle_bytes` what a worker holds once it has imported the workload's libraries."""

    def __init__(
        self,
        profile: Profile,
        setup: Setup,
        recordings: Sequence[Recording],
        timed: Mapping[str, float] = {},
        idle_bytes: int = 0,
    ) -> None:
        assert profile.processor
        threads = setup.threads or profile.datasheet.multiprocessors
        measured = profile.processor.nearest(threads)
        self._rates = rates = profile.processor.rates[measured]
        busy = min(threads, profile.datasheet.multiprocessors)
        self._scale = 1 - _PARALLEL + _PARALLEL * measured / busy
        self._neighbours, self._heap = Neighbours(rates), Heap(recordings, setup)
        held = max(idle_bytes, profile.idle_bytes) + profile.processor.library_bytes
        own = replace(
            profile,
            threads=threads,
            parts={"memory": Part("measured")},
            timed=profile.timed | dict(timed),
            slowdown=rates.slowdown,
            contention=rates.contention,
            overheads=_overheads(rates, recordings),
            idle_bytes=round(held + self._heap.slack_bytes),
        )
        super().__init__(own)

    def stream(self, moved: float) -> float:
        return moved / (self._rates.gbps * 1e9) * self._scale

    def _cost(self, op: Operator) -> Cost:
        if not op.is_work:
            return Cost(0.0, "measured", "")
        faults = self._heap.fresh_bytes(op) / (self._rates.fresh_gbps * 1e9)
        if (us := self.profile.timed.get(signature(op))) is not None:
            return Cost(us * 1e-6 + faults, "timed", op.kind)
        seconds, guessed = self._neighbours.seconds(op)
        return Cost(seconds * self._scale + faults, "fallback" if guessed else "measured", op.kind)


def _overheads(rates: Rates, recordings: Sequence[Recording]) -> overheads.Overheads:
    """The host's time for each call, gathered by the top-level operators that they run under."""
    spent: dict[str, float] = defaultdict(float)
    opened: Counter[str] = Counter()
    for call in recordings[0].step(2):
        updates = call.phase == "optimizer"
        spent[call.top] += rates.update_call_us if updates else rates.pass_call_us
        opened[call.top] += call.opens
    means = {top: overheads.Mean(spent[top] / count, count) for top, count in (+opened).items()}
    operators = {top: overheads.Costs(t1=mean) for top, mean in means.items()}
    return overheads.Overheads(version=overheads.VERSION, traces=0, operators=operators)
