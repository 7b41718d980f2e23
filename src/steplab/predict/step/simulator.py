"""From recordings and a setup to a prediction."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from steplab.core.errors import Unsupported
from steplab.core.setup import Setup
from steplab.predict.kernels import HardwareCosts
from steplab.predict.prediction import Prediction
from steplab.predict.recorded_step import Recording
from steplab.predict.step.accounts import account
from steplab.predict.step.cluster import Cluster
from steplab.predict.step.cutting import SegmentPartition
from steplab.predict.step.pipelined import PipelinedStep
from steplab.predict.step.prices import OperatorPrices
from steplab.predict.step.replicas import ReplicatedStep, ReplicaTransfers, opening
from steplab.predict.step.sharded import ShardedStep
from steplab.predict.step.timeline import Playback, Program, play
from steplab.sim.hardware.overheads import Overheads

_LENGTHS = (4, 6)
"""Steps of so many micro-batches are played, and longer ones follow from their difference."""
_NCCL_BYTES = 400e6
_UNFRAGMENTED = 0.95
_PLANNED = 0.85  # of a GPU, as in the Trainer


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
        self._prices: dict[float, OperatorPrices] = {}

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
                "combine with a pipeline or FSDP; try pp 1 and shard none"
            )
        cluster = Cluster(self.costs, setup)
        if cluster.pace not in self._prices:
            self._prices[cluster.pace] = OperatorPrices(self.costs, self._overheads, cluster.pace)
        step = _SimulatedStep(self._prices[cluster.pace], cluster, setup, memory_limit)
        if setup.pp > 1:
            return step.of_pipeline(ranks[0])
        return step.of_replicas(ranks, ShardedStep if sharded else ReplicatedStep)


class _SimulatedStep:
    def __init__(
        self, prices: OperatorPrices, cluster: Cluster, setup: Setup, limit: int | None
    ) -> None:
        self._prices, self._cluster, self._setup, self._limit = prices, cluster, setup, limit
        self._accum = setup.accum or 1
        self._profile = profile = cluster.costs.profile
        # As in `bench`, a GPU's figure is that of its tensors and a CPU's that of the process.
        self._idle = 0 if cluster.gpu else profile.idle_bytes

    def of_replicas(
        self, recordings: list[Recording], kind: type[ShardedStep | ReplicatedStep]
    ) -> Prediction:
        peers = ReplicaTransfers(self._prices, self._cluster, simulated=len(recordings))
        ranks = [
            kind(self._prices.of(each), peers, self._setup, self._accum) for each in recordings
        ]
        played = self._play(lambda count: [rank.program(count) for rank in ranks], _LENGTHS)
        return self._prediction(played, [rank.peak_bytes() for rank in ranks])

    def of_pipeline(self, recording: Recording) -> Prediction:
        priced, cluster = self._prices.of(recording), self._cluster
        cutting = SegmentPartition(priced, cluster, self._setup, self._accum)
        planned = cluster.gpu and not self._limit
        room = _PLANNED * self._profile.memory_bytes if planned else self._room() - self._idle
        choice = cutting.choose(max(1, room))
        pipeline = PipelinedStep(priced, self._prices, cluster, self._setup, cutting, choice)
        played = self._play(pipeline.programs, pipeline.lengths(self._accum))
        prediction = self._prediction(played, pipeline.peak_bytes())
        figures = {"step_ms": prediction.step_ms, "rank_memory_mb": prediction.rank_memory_mb}
        return replace(prediction, plan=replace(cutting.describe(choice), **figures))

    def _play(self, programs: Callable[[int], list[Program]], lengths: tuple[int, int]) -> Playback:
        def played(micro_batches: int) -> Playback:
            ranks = programs(micro_batches)
            start = opening(self._cluster, self._setup, len(ranks))
            return play([start + program for program in ranks], self._cluster.rules)

        short, long = lengths
        if self._accum <= short + long:
            return played(self._accum)
        return played(short).extended(played(long), (self._accum - short) / (long - short))

    def _room(self) -> float:
        """A GPU's tensors share it with the context, NCCL's buffers and the allocator's gaps."""
        profile, cluster = self._profile, self._cluster
        if self._limit:
            return self._limit
        if not cluster.gpu:
            return profile.memory_bytes / cluster.per_node
        others = profile.idle_bytes + _NCCL_BYTES * (self._setup.ranks > 1)
        return max(0, profile.memory_bytes - others) * _UNFRAGMENTED

    def _prediction(self, played: Playback, peaks: list[float]) -> Prediction:
        breakdown, operators = account(played, self._prices.items)
        fallback = sum(each.total_ms for each in operators if each.fallback)
        return Prediction(
            step_ms=round(float(played.lengths[0]) * 1e3, 6),
            breakdown=breakdown,
            rank_memory_mb=[round(float(peak + self._idle) / 1e6, 3) for peak in peaks],
            memory_limit_mb=round(self._room() / 1e6, 3),
            fallback_share=min(1.0, fallback / breakdown.compute_ms) if fallback else 0.0,
            operators=operators,
        )
