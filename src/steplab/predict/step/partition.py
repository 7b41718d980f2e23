"""Gives a recording's segments to the pipeline planner, and describes the plan that it returns."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from steplab.core.errors import Unsupported, unknown
from steplab.core.pipeline_plan import PipelinePlan
from steplab.core.setup import Setup
from steplab.predict.recorded_step import RecordedParameter, Recording
from steplab.predict.step.cluster import Cluster
from steplab.predict.step.cost_table import CostedRecording
from steplab.predict.step.costed_calls import PHASES
from steplab.sim import planner
from steplab.sim.costs import ACTION_SECONDS, LinkCost, MachineCosts, OperatorGroup
from steplab.sim.events import Array

_PROBE_BYTES = 2**24


class SegmentPartition:
    def __init__(self, costed: CostedRecording, cluster: Cluster, setup: Setup, accum: int) -> None:
        self._costed, self._cluster, self._setup, self._accum = costed, cluster, setup, accum
        self._recording = recording = costed.recording
        self.notes: list[str] = []
        self.users: list[list[RecordedParameter]] = [[] for _ in recording.segments]
        """The parameters of each segment. An unused parameter goes with the one before it."""
        home = 0
        for parameter in recording.parameters:
            home = parameter.segments[0] if parameter.segments else home
            for segment in parameter.segments or (home,):
                self.users[segment].append(parameter)
        trained = [each for each in recording.parameters if self._trains(each)]
        self.trained_bytes = max(1, sum(each.bytes for each in trained))
        sharded = setup.shard == "fsdp" and setup.dp > 1
        self.kept = 1 / setup.dp if sharded else 1.0
        """The share of its stages' optimizer that a rank runs: less than 1 under FSDP."""
        state = sum(each.state_bytes for each in trained) / self.trained_bytes
        self.resident_factor = 2 + self.kept * (state + sharded)

    def choose(self, memory_limit: float) -> planner.PlannerChoice:
        """If no pipeline fits in memory, returns the one that comes closest. Raises Unsupported."""
        setup, update = self._setup, self._costed.update(self._accum).times
        seconds = self._effective_times(update.host, update.calls["seconds"]).sum()
        machine = MachineCosts(
            ranks=setup.pp,
            link=self._link(),
            action_overhead=0.0 if self._cluster.gpu else ACTION_SECONDS,
            resident_factor=self.resident_factor,
            optimizer_per_byte=self.kept * float(seconds) / self.trained_bytes,
            alone_speed=self._cluster.rules.alone_speed,
            memory_limit=int(memory_limit),
        )
        whole = self._unsplittable()
        return planner.plan(
            self._groups(machine.optimizer_per_byte),
            machine,
            self._accum,
            schedule=setup.schedule,
            loops=setup.loops,
            loop_batch=setup.loop_batch,
            prefetch=setup.prefetch,
            cuts=[self._find(name) for name in setup.cut_names] or None,
            trains=setup.mode != "infer",
            can_split=lambda start, end: whole[start] == whole[end],
            must_fit=False,
        )

    def parameters(self, spans: Sequence[tuple[int, int]]) -> list[RecordedParameter]:
        """The parameters of the segments in these spans, without repeats."""
        used = (each for span in spans for users in self.users[slice(*span)] for each in users)
        return list({each.name: each for each in used}.values())

    def describe(self, choice: planner.PlannerChoice) -> PipelinePlan:
        recording = self._recording
        spans = list(pairwise([0, *choice.cuts, len(recording.segments)]))
        return planner.describe(
            choice,
            [recording.segments[cut].name for cut in choice.cuts],
            _modules(recording, spans),
            [sum(p.count for p in self.parameters([span])) for span in spans],
            self.notes,
        )

    def _trains(self, parameter: RecordedParameter) -> bool:
        return parameter.trained and self._setup.mode != "infer"

    def _link(self) -> LinkCost:
        """The planner models a single kind of link, so it is given the slowest."""
        cluster = self._cluster
        far = any(cluster.nodes_of(pair) > 1 for pair in pairwise(range(cluster.pp)))
        latency = cluster.costs.send(0, far)
        return LinkCost(latency, (cluster.costs.send(_PROBE_BYTES, far) - latency) / _PROBE_BYTES)

    def _times(self, which: Array) -> tuple[Array, Array]:
        calls = self._costed.micro_batch(self._accum - 1)
        segments, count = calls.places["segment"], len(self.users)
        host, device = (
            np.bincount(segments[which], times[which], count)
            for times in (calls.times.host, calls.times.calls["seconds"])
        )
        return host, device

    def _groups(self, optimizer_per_byte: float) -> list[OperatorGroup]:
        calls = self._costed.micro_batch(self._accum - 1)
        backward = calls.times.calls["phase"] == PHASES.index("backward")
        forwards, backwards, weights = (
            self._effective_times(*self._times(which)).tolist()
            for which in (~backward, backward, backward & calls.places["weights_only"])
        )
        groups = []
        for index, segment in enumerate(self._recording.segments):
            users = self.users[index]
            trained = [each for each in users if self._trains(each)]
            own = sum(each.bytes for each in trained if len(each.segments) <= 1)
            frozen = sum(each.bytes for each in users if not self._trains(each))
            group = OperatorGroup(
                forward=forwards[index],
                backward=backwards[index],
                backward_weights=weights[index],
                optimizer=own * optimizer_per_byte,
                resident_bytes=int(own * self.resident_factor) + frozen,
                activation_bytes=segment.activation_bytes,
                working_bytes=segment.working_bytes,
                sent_bytes=segment.sent_bytes,
                sent_tensors=segment.sent_tensors,
                shared={each.name: each.bytes for each in trained if len(each.segments) > 1},
            )
            groups.append(group)
        return groups

    def _effective_times(self, host: Array, device: Array) -> Array:
        """For each segment, a time that can be summed over a stage.

        On a GPU, the launch queue lets the host run ahead across segments. So a segment counts its
        host time if it and its neighbours together are host-bound, and else its device time.
        """
        if not (self._cluster.gpu and len(host)):
            return host + device
        near = np.ones(min(len(host), 9))
        bound = np.convolve(host - device, near, "same") > 0
        return np.where(bound, host, device)

    def _unsplittable(self) -> list[int]:
        """A running count of the segments whose weight gradients torch cannot defer."""
        recording, setup = self._recording, self._setup
        barred = [setup.recompute or setup.compile != "none"] * len(self.users)
        for call in recording.first.calls:
            op = recording.operators[call.operator]
            barred[call.segment] |= op.backward and op.kind in ("embedding", "rnn")
        for index, users in enumerate(self.users):
            barred[index] |= any(each.trained and len(each.segments) > 1 for each in users)
        return np.cumsum([0, *barred]).tolist()

    def _find(self, name: str) -> int:
        """The segment that starts with this module, or else the nearest."""
        recording = self._recording
        names = [segment.name for segment in recording.segments]
        for index, each in enumerate(recording.segments):
            if name == each.name or name in each.aliases:
                return index
        module = re.sub(r"[+@]\d+", "", name)
        inside = {i for i, m in enumerate(recording.modules) if f"{m}.".startswith(f"{module}.")}
        calls = [call for call in recording.first.calls if call.phase == "forward"]
        first = next((i for i, call in enumerate(calls) if call.module in inside), None)
        if first is None:
            raise Unsupported(f"cuts: {unknown('module', name, filter(None, recording.modules))}")
        segment = calls[first].segment
        own = [index for index, call in enumerate(calls) if call.segment == segment]
        segment += first - own[0] > own[-1] - first and segment + 1 < len(names)
        if segment and (module != name or first != own[0]):
            self.notes.append(
                f"steplab cannot simulate a cut exactly at {name}, so it uses the nearest place, "
                f"{names[segment]}"
            )
        return segment


def _modules(recording: Recording, spans: Sequence[tuple[int, int]]) -> list[list[str]]:
    """For each stage, the largest modules that lie wholly in it."""
    stage_of = [stage for stage, span in enumerate(spans) for _ in range(*span)]
    calls = (call for call in recording.first.calls if call.phase == "forward")
    visits = dict.fromkeys((recording.modules[c.module], stage_of[c.segment]) for c in calls)
    stages: dict[str, set[int]] = {}
    for name, stage in visits:
        for outer in _outer(name):
            stages.setdefault(outer, set()).add(stage)
    found: list[dict[str, None]] = [{} for _ in spans]
    for name, stage in visits:
        if whole := next((outer for outer in _outer(name) if len(stages[outer]) == 1), ""):
            found[stage][whole] = None
    return [list(names) for names in found]


def _outer(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))] if name else []
