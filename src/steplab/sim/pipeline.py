"""One pipelined step on the event simulator: its time, and each rank's memory.

The step is the schedule, then the sum of shared gradients, then the optimizer on all ranks.
"""

from functools import cached_property

import numpy as np

from steplab.sim.events import Array, Contention, TaskGraph
from steplab.sim.schedules import Action, ScheduleOrder, sequence
from steplab.sim.stages import GroupSums, StageCosts

_KINDS = {"F": 0, "B": 1, "I": 1, "W": 2}
_MESSAGES = 3


class SimulatedSchedule:
    """A schedule's actions and messages as a task graph, which serves any choice of cuts.

    Under zero-bubble, every stage but the first has an I and a W task (see `Action`). A stage that
    cannot split its backward pass spends all of it in I and no time in W, which is the same as B.
    """

    def __init__(self, model: GroupSums, order: ScheduleOrder, micro_batches: int) -> None:
        self.ranks = ranks = model.machine.ranks
        self.stages = stages = ranks * order.loops
        self.contention = Contention(ranks, model.machine.alone_speed)
        split = [stage > 0 for stage in range(stages)]
        self.actions = sequence(order, ranks, micro_batches, split, trains=model.trains)

    @cached_property
    def _tasks(self) -> tuple[TaskGraph, Array, Array]:
        """The graph, each task's row in the table of durations, and the tasks that are actions."""
        graph, ranks, stages = TaskGraph(), self.ranks, self.stages
        rows, work = [], []
        arrivals: dict[tuple[bool, int, int], tuple[int]] = {}
        for kind, stage, micro_batch in self.actions:
            forward, rank = kind == "F", stage % ranks
            task = graph.add(rank, arrivals.pop((forward, stage, micro_batch), ()))
            work.append(task)
            rows.append(_KINDS[kind] * stages + stage)
            receiver = stage + 1 if forward else stage - 1
            if kind != "W" and 0 <= receiver < stages:
                message = graph.add((rank, receiver % ranks), (task,))
                arrivals[forward, receiver, micro_batch] = (message,)
                rows.append(_MESSAGES * stages + max(stage, receiver))
        return graph, np.array(rows), np.array(work)

    def times(self, stages: StageCosts) -> tuple[Array, Array]:
        """Each action's start and end, before the correction for `Contention`."""
        graph, rows, work = self._tasks
        table = np.concatenate([stages.forward, stages.inputs, stages.weights, stages.sending])
        durations = table[rows]
        if durations.shape[1] == 1:
            ends = np.array(graph.ends(durations[:, 0].tolist()))[work, None]
        else:
            ends = graph.ends_of_many(durations)[work]
        return ends - durations[work], ends

    def span(self, stages: StageCosts) -> Array:
        return self.contention.span(*self.times(stages))

    def after(self, stages: StageCosts) -> Array:
        """The time from the end of the schedule to the end of the step."""
        optimizer = stages.optimizer()
        return stages.all_reduce() + self.contention.together(optimizer.max(0), optimizer.sum(0))

    @cached_property
    def _peaks_in_flight(self) -> Array:
        """The micro-batches in flight at each moment at which a rank's memory may peak. The axes
        are [held until I or until W, moment, stage]."""
        held = [[0] * 2 * (self.stages // self.ranks) for _ in range(self.ranks)]
        peaks: list[set[tuple[int, ...]]] = [{tuple(each)} for each in held]
        rising = [False] * self.ranks
        for kind, stage, _ in self.actions:
            loop, rank = divmod(stage, self.ranks)
            if kind != "F" and rising[rank]:
                peaks[rank].add(tuple(held[rank]))
            rising[rank] = kind == "F"
            change = 1 if kind == "F" else -1
            held[rank][2 * loop] += change * (kind != "W")
            held[rank][2 * loop + 1] += change * (kind != "I")
        table = np.zeros((max(map(len, peaks)), self.ranks, len(held[0])))
        for rank, each in enumerate(peaks):
            table[: len(each), rank] = sorted(each)
        by_loop = table.reshape(len(table), self.ranks, -1, 2).transpose(3, 0, 2, 1)
        return by_loop.reshape(2, len(table), self.stages)

    def _activation_bytes(self, stages: StageCosts) -> Array:
        """The bytes of activations, with the axes [stage, candidate, moment]."""
        until_inputs, until_weights = self._peaks_in_flight.transpose(0, 2, 1)[:, :, None]
        in_flight = np.where(stages.split[:, :, None], until_weights, until_inputs)
        return in_flight * stages.activations[:, :, None]

    def rank_bytes(self, stages: StageCosts) -> Array:
        return (
            stages.by_rank(stages.kept_bytes()).sum(0)
            + stages.shared_bytes * stages.model.machine.resident_factor
            + stages.by_rank(self._activation_bytes(stages)).sum(0).max(2)
            + stages.by_rank(stages.working_bytes()).max(0)
        )

    def stage_bytes(self, stages: StageCosts) -> Array:
        """Each stage's own peak. A rank's stages need not peak together."""
        model = stages.model
        shared = (stages.uses * model.shared_bytes).sum(2) * model.machine.resident_factor
        activations = self._activation_bytes(stages).max(2)
        return stages.kept_bytes() + shared + activations + stages.working_bytes()

    def timeline(self, stages: StageCosts) -> list[tuple[Action, float, float]]:
        """The first candidate's actions as they are really run, with their starts and ends."""
        starts, ends = self.contention.real_times(*(times[:, 0] for times in self.times(stages)))
        split = stages.split[:, 0].tolist()
        return [
            (action._replace(kind="B") if whole and action.kind == "I" else action, start, end)
            for action, start, end in zip(self.actions, starts.tolist(), ends.tolist(), strict=True)
            if not ((whole := not split[action.stage]) and action.kind == "W")
        ]


class PipelineEstimate:
    """Estimates a schedule's step time and memory, in a time independent of the micro-batches.

    A long schedule soon repeats itself, so its length is extrapolated from two short ones.
    """

    def __init__(self, model: GroupSums, order: ScheduleOrder) -> None:
        self.model, self.order = model, order
        count, ranks = model.micro_batches, model.machine.ranks
        period = order.loop_batch if order.loops > 1 else 1
        extra = -(-max(ranks, 8) // period) * period
        short = -(-max(2 * ranks, 8) // period) * period + count % period
        if count <= 1.5 * (2 * short + extra):
            self.runs, self.repeats = [SimulatedSchedule(model, order, count)], 0.0
        else:
            self.runs = [
                SimulatedSchedule(model, order, short),
                SimulatedSchedule(model, order, short + extra),
            ]
            self.repeats = (count - short) / extra
        # Only GPipe holds more as the micro-batches grow.
        self._growth = (
            count / (short + extra) if self.repeats and order.traits.forwards_first else 1
        )

    def __call__(self, bounds: Array) -> tuple[Array, Array]:
        stages = StageCosts(self.model, bounds, self.order.traits.splits_backward)
        stages.activations = stages.activations * self._growth
        spans = [run.span(stages) for run in self.runs]
        span = spans[0] + (spans[-1] - spans[0]) * self.repeats
        return span + self.runs[-1].after(stages), self.runs[-1].rank_bytes(stages)
