"""From recordings and a setup to a prediction."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from steplab.simulate.kernels import Costs
from steplab.simulate.step.accounts import account
from steplab.simulate.step.cluster import Cluster
from steplab.simulate.step.cutting import Cutting
from steplab.simulate.step.pipelined import Pipelined
from steplab.simulate.step.prices import Prices
from steplab.simulate.step.replicas import Peers, Replicated, opening
from steplab.simulate.step.sharded import Sharded
from steplab.simulate.step.timeline import Played, Program, play
from steplab.spec.errors import Unsupported
from steplab.spec.overheads import Overheads
from steplab.spec.prediction import Prediction
from steplab.spec.recording import Recording
from steplab.spec.setup import Setup

_LENGTHS = (4, 6)
"""Steps of so many micro-batches are played, and longer ones follow from their difference."""
_NCCL_BYTES = 400e6
_UNFRAGMENTED = 0.95
_PLANNED = 0.85  # of a GPU, as in the Trainer


def simulate_step(
    recordings: Recording | Sequence[Recording],
    setup: Setup,
    costs: Costs,
    overheads: Overheads | None = None,
    memory_limit: int | None = None,
) -> Prediction:
    """See `Simulator`, which is quicker for many setups of one recording."""
    return Simulator(costs, overheads).step(recordings, setup, memory_limit)


class Simulator:
    """`overheads` replace the profile's own, or else the shared ones."""

    def __init__(self, costs: Costs, overheads: Overheads | None = None) -> None:
        self.costs, self._overheads = costs, overheads or costs.profile.overheads
        self._prices: dict[float, Prices] = {}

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
            self._prices[cluster.pace] = Prices(self.costs, self._overheads, cluster.pace)
        step = _Step(self._prices[cluster.pace], cluster, setup, memory_limit)
        if setup.pp > 1:
            return step.of_pipeline(ranks[0])
        return step.of_replicas(ranks, Sharded if sharded else Replicated)


class _Step:
    def __init__(self, prices: Prices, cluster: Cluster, setup: Setup, limit: int | None) -> None:
        self._prices, self._cluster, self._setup, self._limit = prices, cluster, setup, limit
        self._accum = setup.accum or 1
        self._profile = profile = cluster.costs.profile
        # As in `bench`, a GPU's figure is that of its tensors and a CPU's that of the process.
        self._idle = 0 if cluster.gpu else profile.idle_bytes

    def of_replicas(
        self, recordings: list[Recording], kind: type[Sharded | Replicated]
    ) -> Prediction:
        peers = Peers(self._prices, self._cluster, simulated=len(recordings))
        ranks = [
            kind(self._prices.of(each), peers, self._setup, self._accum) for each in recordings
        ]
        played = self._play(lambda count: [rank.program(count) for rank in ranks], _LENGTHS)
        return self._prediction(played, [rank.peak_bytes() for rank in ranks])

    def of_pipeline(self, recording: Recording) -> Prediction:
        priced, cluster = self._prices.of(recording), self._cluster
        cutting = Cutting(priced, cluster, self._setup, self._accum)
        planned = cluster.gpu and not self._limit
        room = _PLANNED * self._profile.memory_bytes if planned else self._room() - self._idle
        choice = cutting.choose(max(1, room))
        pipeline = Pipelined(priced, self._prices, cluster, self._setup, cutting, choice)
        played = self._play(pipeline.programs, pipeline.lengths(self._accum))
        prediction = self._prediction(played, pipeline.peak_bytes())
        figures = {"step_ms": prediction.step_ms, "rank_memory_mb": prediction.rank_memory_mb}
        return replace(prediction, plan=replace(cutting.describe(choice), **figures))

    def _play(self, programs: Callable[[int], list[Program]], lengths: tuple[int, int]) -> Played:
        def played(micro_batches: int) -> Played:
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

    def _prediction(self, played: Played, peaks: list[float]) -> Prediction:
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
