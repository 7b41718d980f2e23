"""Simulates a step from its recordings and its setup, and returns the prediction."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from steplab.core.errors import Unsupported
from steplab.core.setup import Setup
from steplab.predict.kernels import HardwareCosts
from steplab.predict.prediction import Prediction
from steplab.predict.recorded_step import Recording
from steplab.predict.step.breakdown import break_down
from steplab.predict.step.cluster import Cluster
from steplab.predict.step.cost_table import CostTable
from steplab.predict.step.partition import SegmentPartition
from steplab.predict.step.pipelined import PipelinedStep
from steplab.predict.step.replicas import ReplicatedStep, ReplicaTransfers, opening
from steplab.predict.step.sharded import ShardedStep
from steplab.predict.step.timeline import Program, SimulatedTimes, run_programs
from steplab.sim.hardware.overheads import Overheads

_LENGTHS = (4, 6)
"""A step with many micro-batches is extrapolated from simulated steps with these numbers."""
_NCCL_BYTES = 400e6
_UNFRAGMENTED = 0.95
_PLANNED = 0.85
"""The share of a GPU's memory that a pipeline is planned to use, as in the Trainer."""


def simulate_step(
    recordings: Recording | Sequence[Recording],
    setup: Setup,
    costs: HardwareCosts,
    overheads: Overheads | None = None,
    memory_limit: int | None = None,
) -> Prediction:
    """See `StepSimulator`, which is quicker for many setups of one recording."""
    return StepSimulator(costs, overheads).step(recordings, setup, memory_limit)


class StepSimulator:
    """`overheads` replace the profile's own, or else the shared ones."""

    def __init__(self, costs: HardwareCosts, overheads: Overheads | None = None) -> None:
        self.costs, self._overheads = costs, overheads or costs.profile.overheads
        self._costs: dict[float, CostTable] = {}

    def step(
        self,
        recordings: Recording | Sequence[Recording],
        setup: Setup,
        memory_limit: int | None = None,
    ) -> Prediction:
        """One recording serves all ranks; a workload that shards itself has one for each.

        The ranks are spread over `setup.nodes`; see `cluster.nodes_for`. Raises Unsupported.
        """
        ranks = [recordings] if isinstance(recordings, Recording) else list(recordings)
        sharded = setup.shard == "fsdp" and setup.dp > 1
        if ranks[0].shards_itself and setup.dp > 1 and (sharded or setup.pp > 1):
            raise Unsupported(
                "this workload shards itself over the replicas (`parallelize`), which does not "
                "combine with a pipeline or FSDP; try --pp 1 and --shard none"
            )
        cluster = Cluster(self.costs, setup)
        if cluster.slowdown not in self._costs:
            self._costs[cluster.slowdown] = CostTable(self.costs, self._overheads, cluster.slowdown)
        step = _SimulatedStep(self._costs[cluster.slowdown], cluster, setup, memory_limit)
        if setup.pp > 1:
            return step.of_pipeline(ranks[0])
        return step.of_replicas(ranks, ShardedStep if sharded else ReplicatedStep)


class _SimulatedStep:
    def __init__(
        self, cost_table: CostTable, cluster: Cluster, setup: Setup, limit: int | None
    ) -> None:
        self._costs, self._cluster, self._setup, self._limit = cost_table, cluster, setup, limit
        self._accum = setup.accum or 1
        self._profile = profile = cluster.costs.profile
        # As in `bench`, a GPU's figure is that of its tensors and a CPU's that of the process.
        self._idle = 0 if cluster.gpu else profile.idle_bytes

    def of_replicas(
        self, recordings: list[Recording], kind: type[ShardedStep | ReplicatedStep]
    ) -> Prediction:
        transfers = ReplicaTransfers(self._costs, self._cluster, simulated=len(recordings))
        ranks = [
            kind(self._costs.of(each), transfers, self._setup, self._accum) for each in recordings
        ]
        timeline = self._simulate(lambda count: [rank.program(count) for rank in ranks], _LENGTHS)
        return self._prediction(timeline, [rank.peak_bytes() for rank in ranks])

    def of_pipeline(self, recording: Recording) -> Prediction:
        costed, cluster = self._costs.of(recording), self._cluster
        partition = SegmentPartition(costed, cluster, self._setup, self._accum)
        planned = cluster.gpu and not self._limit
        limit_bytes = (
            _PLANNED * self._profile.memory_bytes if planned else self._memory_limit() - self._idle
        )
        choice = partition.choose(max(1, limit_bytes))
        pipeline = PipelinedStep(costed, self._costs, cluster, self._setup, partition, choice)
        timeline = self._simulate(pipeline.programs, pipeline.lengths(self._accum))
        prediction = self._prediction(timeline, pipeline.peak_bytes())
        figures = {"step_ms": prediction.step_ms, "rank_memory_mb": prediction.rank_memory_mb}
        return replace(prediction, plan=replace(partition.describe(choice), **figures))

    def _simulate(
        self, programs: Callable[[int], list[Program]], lengths: tuple[int, int]
    ) -> SimulatedTimes:
        def timeline(micro_batches: int) -> SimulatedTimes:
            ranks = programs(micro_batches)
            start = opening(self._cluster, self._setup, len(ranks))
            return run_programs([start + program for program in ranks], self._cluster.rules)

        short, long = lengths
        if self._accum <= short + long:
            return timeline(self._accum)
        return timeline(short).extended(timeline(long), (self._accum - short) / (long - short))

    def _memory_limit(self) -> float:
        """The bytes that a rank may use. A GPU also holds the CUDA context and NCCL's buffers, and
        loses some memory to fragmentation."""
        profile, cluster = self._profile, self._cluster
        if self._limit:
            return self._limit
        if not cluster.gpu:
            return profile.memory_bytes / cluster.per_node
        others = profile.idle_bytes + _NCCL_BYTES * (self._setup.ranks > 1)
        return max(0, profile.memory_bytes - others) * _UNFRAGMENTED

    def _prediction(self, timeline: SimulatedTimes, peaks: list[float]) -> Prediction:
        breakdown, operators = break_down(timeline, self._costs.items)
        fallback = sum(each.total_ms for each in operators if each.fallback)
        return Prediction(
            step_ms=round(float(timeline.lengths[0]) * 1e3, 6),
            breakdown=breakdown,
            rank_memory_mb=[round(float(peak + self._idle) / 1e6, 3) for peak in peaks],
            memory_limit_mb=round(self._memory_limit() / 1e6, 3),
            fallback_share=min(1.0, fallback / breakdown.compute_ms) if fallback else 0.0,
            operators=operators,
        )
