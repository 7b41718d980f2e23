"""Chooses a pipeline's cuts and schedule: the shortest simulated step that fits in memory."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from steplab.core.errors import Unsupported
from steplab.core.pipeline_plan import PipelinePlan, PlannedStage, ScheduledAction
from steplab.core.schedules import plain_schedule
from steplab.sim.costs import MachineCosts, OperatorGroup
from steplab.sim.pipeline import PipelineEstimate, SimulatedSchedule
from steplab.sim.schedule_options import candidates
from steplab.sim.schedules import Action, ScheduleOrder
from steplab.sim.search import OrderCandidate, search
from steplab.sim.stages import GroupSums, StageCosts

_LEAST_GAIN = 0.03
"""A more complex schedule is chosen only if it is at least this much faster."""
_MOST_SPANS = 200
_MOST_SIMULATED = 256
"""At most this many micro-batches are simulated. More are extrapolated."""


class StageCost(msgspec.Struct, frozen=True):
    rank: int
    start: int
    end: int
    """The stage is groups[start:end]."""
    forward: float
    backward: float
    """For one micro-batch, with all ranks busy, host overhead included."""
    memory: int


class PlannerChoice(msgspec.Struct, frozen=True):
    order: ScheduleOrder
    cuts: list[int]
    """The group with which each stage after the first begins."""
    split: list[bool]
    """Whether each stage runs its backward as I and W."""
    step: float
    bubble: float
    """The share of the ranks' time in the schedule that they spend waiting."""
    stages: list[StageCost]
    rank_memory: list[int]
    timeline: list[tuple[Action, float, float]]
    """Every action with its start and end."""


def plan(
    groups: Sequence[OperatorGroup],
    machine: MachineCosts,
    micro_batches: int,
    *,
    schedule: str | None = None,
    loops: int | None = None,
    loop_batch: int | None = None,
    prefetch: int | None = None,
    cuts: Sequence[int] | None = None,
    trains: bool = True,
    can_split: Callable[[int, int], bool] = lambda start, end: True,
    must_fit: bool = True,
) -> PlannerChoice:
    """Searches over the options that are None. A cut c means that a stage begins with group c.

    `can_split(start, end)` says whether the stage of groups[start:end] may split its backward pass.
    Raises Unsupported if the options contradict each other, or if nothing fits in memory. With
    `must_fit=False`, it returns the pipeline that comes closest to fitting instead.
    """
    model = GroupSums(groups, machine, micro_batches, trains, can_split)
    orders = candidates(model, schedule, loops, loop_batch, prefetch, cuts)
    searched = search(model, orders, None if cuts is None else list(cuts))
    best = min(searched, key=lambda candidate: candidate.score)
    if best.score[0]:
        if not must_fit:
            return _choice(best)
        fixed = any(option is not None for option in (schedule, loops, loop_batch, prefetch, cuts))
        raise Unsupported(_too_large(_choice(best), machine, fixed))
    enough = (0, best.score[1] / (1 - _LEAST_GAIN))
    return _choice(next(candidate for candidate in searched if candidate.score < enough))


def _choice(candidate: OrderCandidate) -> PlannerChoice:
    model, order, bounds = candidate.model, candidate.order, candidate.kept[:, :1]
    ranks = model.machine.ranks
    simulated = min(model.micro_batches, max(_MOST_SIMULATED, 4 * ranks))
    run = SimulatedSchedule(model, order, simulated)
    stages = StageCosts(model, bounds, order.traits.splits_backward)
    timeline = run.timeline(stages)
    span = max(end for _, _, end in timeline)
    busy = sum(end - start for _, start, end in timeline)
    if simulated < model.micro_batches:
        growth = model.micro_batches / simulated
        span = (PipelineEstimate(model, order)(bounds)[0] - run.after(stages)).item()
        busy *= growth
        stages.activations = stages.activations * (growth if order.traits.forwards_first else 1)
    edges = bounds[:, 0].tolist()
    costs = np.hstack([stages.forward, stages.inputs + stages.weights, run.stage_bytes(stages)])
    return PlannerChoice(
        order=order,
        cuts=edges[1:-1],
        split=stages.split[:, 0].tolist(),
        step=span + run.after(stages).item(),
        bubble=max(0.0, 1 - busy / (span * ranks)) if span else 0.0,
        stages=[
            StageCost(index % ranks, edges[index], edges[index + 1], forward, backward, round(size))
            for index, (forward, backward, size) in enumerate(costs.tolist())
        ],
        rank_memory=[round(size) for size in run.rank_bytes(stages)[:, 0].tolist()],
        timeline=timeline,
    )


def _too_large(nearest: PlannerChoice, machine: MachineCosts, fixed: bool) -> str:
    need = max(nearest.rank_memory)
    free = ", or leave the cuts and the schedule to the planner" if fixed else ""
    return (
        f"no pipeline was found that fits in {_megabytes(machine.memory_limit or 0)} a rank: the "
        f"nearest needs {_megabytes(need)} on rank {nearest.rank_memory.index(need)}; "
        f"try a larger pp, a smaller batch or accum, or a higher memory limit{free}"
    )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e8 else f"{size / 1e6:.3g} MB"


def describe(
    choice: PlannerChoice,
    cut_names: Sequence[str],
    modules_per_stage: Sequence[Sequence[str]],
    parameters_per_stage: Sequence[int],
    notes: Sequence[str] = (),
) -> PipelinePlan:
    """The plan as it is printed and stored. `cut_names` has a name for each of `choice.cuts`."""
    order = choice.order
    stages = [
        PlannedStage(
            rank=cost.rank,
            modules=list(modules),
            parameters=parameters,
            forward_ms=_ms(cost.forward),
            backward_ms=_ms(cost.backward),
            memory_mb=cost.memory / 1e6,
            splits_backward=splits,
        )
        for cost, modules, parameters, splits in zip(
            choice.stages, modules_per_stage, parameters_per_stage, choice.split, strict=True
        )
    ]
    notes, timeline = list(notes), _timeline(choice)
    if order.traits.splits_backward and not any(choice.split):
        same = plain_schedule(looped=order.loops > 1)
        notes.append(f"no stage can defer its weight gradients, so {order.schedule} runs as {same}")
    return PipelinePlan(
        schedule=order.schedule,
        loops=order.loops,
        loop_batch=order.loop_batch,
        prefetch=order.prefetch,
        cuts=[name for name, _ in zip(cut_names, choice.cuts, strict=True)],
        step_ms=_ms(choice.step),
        bubble=round(choice.bubble, 4),
        rank_memory_mb=[size / 1e6 for size in choice.rank_memory],
        stages=stages,
        timeline=timeline,
        truncated=sum(map(len, timeline)) < len(choice.timeline),
        notes=notes,
    )


def _timeline(choice: PlannerChoice) -> list[list[ScheduledAction]]:
    """Each rank's actions, cut off when the first rank reaches `_MOST_SPANS` of them."""
    rows: list[list[ScheduledAction]] = [[] for _ in choice.rank_memory]
    for (kind, stage, micro_batch), start, end in sorted(choice.timeline, key=lambda each: each[1]):
        row = rows[stage % len(rows)]
        if len(row) == _MOST_SPANS:
            break
        row.append(ScheduledAction(kind, stage, micro_batch, _ms(start), _ms(end)))
    return rows


def _ms(seconds: float) -> float:
    return round(seconds * 1e3, 4)
