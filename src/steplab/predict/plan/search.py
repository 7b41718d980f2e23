"""Predicts the candidates that could be among the best.

A recording takes seconds for each micro-batch size, and the search for a deep pipeline's cuts and
order can take a minute. So each layout climbs from a good size only while the step gets no slower,
pipelines deepen only while that pays, and only the best of them try every schedule. Values that
the user lists are all tried. Effort is counted, not timed, so a plan does not depend on the load.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import asdict

from steplab.core import secrets
from steplab.core.case import Case
from steplab.core.errors import CaseFailed
from steplab.core.schedules import SCHEDULES, plain_schedule
from steplab.core.sharders import SHARDERS
from steplab.predict.plan.result import PlanResult
from steplab.predict.plan.space import DeviceLayout, SearchSpace
from steplab.predict.predictor import Predictor
from steplab.predict.recorded_step import Recording
from steplab.run.command import TaskWorkers

_SLOWER = 1.1
_RECOMPUTING = 1.15  # it repeats the forward pass, which is at least this much of a step
_LEAST_BUBBLE = 1 / 6  # of 1f1b's, under zero-bubble with two loops
_FREE_DEPTH = 4
"""Up to this `pp`, the pipeline planner tries all its loops and rounds."""
_MOST_REFINED, _MOST_REFINED_RANKS = 4, 32
_OTHER_SCHEDULES = sorted(
    (name for name in SCHEDULES if name != plain_schedule(looped=False)),
    key=lambda name: SCHEDULES[name].forwards_first,  # they hold the most, so lose a tie
)


@dataclass
class PlanCandidate:
    layout: DeviceLayout
    case: Case
    result: PlanResult

    @property
    def ms(self) -> float:
        return self.result.step_ms or math.inf

    def fail(self, failure: CaseFailed) -> None:
        known = secrets.known_secrets(self.case)
        self.result.status = failure.status
        self.result.reason = secrets.scrub(failure.reason, known)
        self.result.detail = failure.detail and secrets.scrub(failure.detail, known)


class _Seen(NamedTuple):
    """What became of one size: `ok`, `oom` or `failed`. The time may be only a lower bound."""

    status: str
    ms: float = math.inf
    nearly: bool = False


class PlanSearch:
    """`kept` is how many of the best must not be lost to a bound."""

    def __init__(
        self,
        space: SearchSpace,
        predictor: Predictor,
        workers: TaskWorkers,
        kept: int,
        tried: Callable[[PlanCandidate], None],
    ) -> None:
        self._space, self._predictor, self._workers = space, predictor, workers
        self._kept, self._tried = kept, tried
        self.candidates: list[PlanCandidate] = []
        self._passes: dict[bytes, float] = {}
        self._rooms: dict[str | None, float] = {}

    def run(self, layouts: Sequence[DeviceLayout]) -> None:
        too_large = self._deepen(layouts)
        if not self._space.fixes("recompute"):
            hopeful = (each for each, ms in too_large if _RECOMPUTING * ms <= self._bar(1))
            self._deepen([each.changed(recompute=True) for each in hopeful])
        if not self._space.fixes("schedule"):
            self._vary_schedules()

    def ranked(self) -> list[PlanCandidate]:
        """Those that fit, the fastest first; of equals, the simplest."""
        return sorted((each for each in self.candidates if each.result.ok), key=lambda c: c.ms)

    def _bar(self, place: int) -> float:
        ranked = self.ranked()
        return ranked[place - 1].ms if len(ranked) >= place else math.inf

    def _deepen(self, layouts: Sequence[DeviceLayout]) -> list[tuple[DeviceLayout, float]]:
        """Returns the layouts that fit at no size, each with the step that it would have."""
        too_large, shallower = [], math.inf
        for pp, same in itertools.groupby(layouts, lambda layout: layout.case.setup.pp):
            best = math.inf
            for layout in same:
                seen = self._walk(layout)
                best = min(best, _fastest(seen, "ok"))
                if _fastest(seen, "ok") == math.inf > _fastest(seen, "oom"):
                    too_large.append((layout, _fastest(seen, "oom")))
            enough = min(_SLOWER * shallower, max(shallower, self._bar(self._kept)))
            if best > enough and not self._space.fixes("dp", "pp"):
                break
            shallower = min(shallower, best) if pp > 1 else shallower
        return too_large

    def _walk(self, layout: DeviceLayout) -> list[_Seen]:
        if self._space.fixes("batch", "accum"):
            return [self._try(layout, size) for size in layout.sizes]
        sizes, setup, ranked = layout.sizes, layout.case.setup, self.ranked()
        other_sharder = ranked and setup.sharder not in (None, SHARDERS[0])
        if other_sharder and not self._space.fixes("sharder") and self._tables_apart(ranked[0]):
            return []
        # Tables' exchanges favour one large micro-batch, and each rank costs a recording.
        usual = sizes[-1] if setup.sharder else setup.batch
        known = (ranked[0].case.setup.batch if ranked else usual) or 1
        start = min(range(len(sizes)), key=lambda i: abs(math.log(sizes[i] / known)))
        seen = [self._try(layout, sizes[start])]
        if other_sharder and seen[0].status == "ok":
            return seen
        for onward, rising in ((sizes[start + 1 :], True), (sizes[:start][::-1], False)):
            path = seen[:1]
            for size in onward:
                alone = size == layout.share and setup.pp == 1
                if not _goes_on(path, _fastest(seen, "ok"), rising, alone):
                    break
                path.append(self._try(layout, size))
                seen.append(path[-1])
        return seen

    def _tables_apart(self, candidate: PlanCandidate) -> bool:
        """Whether round robin left a rank without a table, so that none has two to part."""
        if candidate.case.setup.sharder != SHARDERS[0]:
            return False
        ranks = self._predictor.recordings(candidate.case, self._workers)
        return not all(any(p.local for p in each.parameters) for each in ranks)

    def _vary_schedules(self) -> None:
        """Another schedule can win back the bubble, but no more."""
        ranks = 0
        pipelines = [each for each in self.ranked() if each.result.plan]
        for base in pipelines[:_MOST_REFINED]:
            plan, parts = base.result.plan, base.result.breakdown
            assert plan and parts
            hope = base.ms - parts.bubble_ms - parts.exposed_comm_ms
            if ranks >= _MOST_REFINED_RANKS or hope > self._bar(self._kept):
                continue
            ranks += base.case.setup.pp
            for schedule in _OTHER_SCHEDULES:
                # One micro-batch leaves nothing to reorder.
                twin = SCHEDULES[schedule].forwards_first and base.case.setup.accum == 1
                if schedule != plan.schedule and not twin:
                    layout = base.layout.changed(schedule=schedule)
                    other = self._predict(layout, self._case(layout, base.case.setup.batch or 1))
                    if _differs(other.result):
                        self._add(other)

    def _try(self, layout: DeviceLayout, size: int) -> _Seen:
        case = self._case(layout, size)
        if not layout.task.failure and (bound := self._ruled_out(case)):
            return bound
        self._add(candidate := self._predict(layout, case))
        result = candidate.result
        if result.fits is None:
            return _Seen("failed")
        nearly = (result.peak_memory_mb or 0) < 1.5 * (result.memory_limit_mb or 0)
        return _Seen(result.status, candidate.ms, nearly)

    def _case(self, layout: DeviceLayout, size: int) -> Case:
        """With few orders left for the pipeline planner, which needs long for each."""
        case = layout.at(size)
        setup = case.setup
        if setup.pp == 1:
            return case
        looped = (setup.loops or 1) > 1 or len(setup.cut_names) >= setup.pp
        schedule = setup.schedule or plain_schedule(looped)
        keys: dict[str, object] = {"schedule": schedule}
        if setup.pp > _FREE_DEPTH and not setup.cuts:
            keys["loops"] = loops = setup.loops or SCHEDULES[schedule].fewest_loops
            if loops > 1:
                keys["loop_batch"] = setup.loop_batch or min(setup.pp, setup.accum or 1)
        return case.changed(keys)

    def _ruled_out(self, case: Case) -> _Seen | None:
        """Without a simulation, from what other candidates have shown."""
        setup = case.setup
        if not self.candidates or (setup.pp == 1 and setup.shard == "none"):
            return None
        if setup.pp > 1 and (passes := self._passes.get(_work(case))):
            least = passes / setup.pp * ((setup.accum or 1) + (setup.pp - 1) * _LEAST_BUBBLE)
            if least > self._bar(self._kept):
                return _Seen("ok", least)
        try:
            (recording,) = self._predictor.recordings(case.changed({"dp": 1}), self._workers)
        except CaseFailed:
            return None
        if recording.shards_itself and setup.dp > 1:
            return _Seen("failed")
        room = self._rooms.get(case.hardware, math.inf)
        return _Seen("oom") if setup.pp > 1 and _least_mb(recording, case) > room else None

    def _predict(self, layout: DeviceLayout, case: Case) -> PlanCandidate:
        candidate = PlanCandidate(layout, case, PlanResult.of(secrets.public(case), "ok"))
        try:
            if layout.task.failure:
                raise layout.task.failure
            candidate.result = result = PlanResult(
                **asdict(self._predictor.predict(case, self._workers))
            )
        except CaseFailed as failure:
            candidate.fail(failure)
            return candidate
        if result.plan:
            candidate.case = case.changed(asdict(case.setup.following(result.plan)))
        if not result.fits:
            result.status, result.reason = "oom", "it is predicted not to fit"
        return candidate

    def _add(self, candidate: PlanCandidate) -> None:
        case, result = candidate.case, candidate.result
        self.candidates.append(candidate)
        if result.breakdown and result.memory_limit_mb:
            phases = result.breakdown.by_phase_ms
            passes = phases.get("forward", 0) + phases.get("backward", 0)
            self._passes.setdefault(_work(case), passes * case.setup.pp / (case.setup.accum or 1))
            self._rooms[case.hardware] = result.memory_limit_mb
        self._tried(candidate)


def _goes_on(path: list[_Seen], best: float, rising: bool, alone: bool) -> bool:
    """Whether the next size is worth a try. `alone` if it is the step's only micro-batch, which
    holds no gradients beside its activations and so may fit where a smaller one does not."""
    last = path[-1]
    if last.status == "failed":  # perhaps of this size only, as a batch norm fails on one sample
        return len(path) < 2 or path[-2].status != "failed"
    if last.status == "oom":
        return (alone and last.nearly) if rising else True
    return last.ms <= _SLOWER * best


def _fastest(seen: Iterable[_Seen], status: str) -> float:
    return min((each.ms for each in seen if each.status == status), default=math.inf)


def _work(case: Case) -> bytes:
    """Equal for cases whose micro-batches do the same work at the same pace."""
    orders = dict.fromkeys(("accum", "schedule", "loops", "loop_batch", "prefetch", "cuts"))
    return case.changed(orders | {"dp": 1, "pp": 1, "shard": "none"}).identity()


def _least_mb(recording: Recording, case: Case) -> float:
    """Of a pipeline's mean rank, before any activation."""
    kept = 1 / case.setup.dp if case.setup.shard == "fsdp" else 1
    held = (p.bytes + p.gradient_bytes + kept * p.state_bytes for p in recording.parameters)
    return sum(held) / case.setup.pp / 1e6


def _differs(result: PlanResult) -> bool:
    """Whether a schedule is one of its own here. Without a split, zero-bubble is another's twin."""
    if result.plan is None:
        return False
    splits = any(stage.splits_backward for stage in result.plan.stages)
    return splits or not SCHEDULES[result.plan.schedule].splits_backward
