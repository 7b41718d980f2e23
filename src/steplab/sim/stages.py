"""What stages cost, for many ways to cut a model at once.

`bounds` has a column for each candidate: 0, its cuts, and the number of groups. Every other table
has the same columns, and a row for each stage or rank.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from steplab.sim.costs import LinkCost, MachineCosts, OperatorGroup
from steplab.sim.events import Array


class GroupSums:
    """The groups as running sums, so that a stage's cost is a difference."""

    def __init__(
        self,
        groups: Sequence[OperatorGroup],
        machine: MachineCosts,
        micro_batches: int,
        trains: bool = True,
        can_split: Callable[[int, int], bool] = lambda start, end: True,
    ) -> None:
        self.size, self.machine = len(groups), machine
        self.micro_batches, self.trains = micro_batches, trains
        self.can_split = cache(can_split)
        self.forward = _sums([g.forward for g in groups])
        self.backward = _sums([g.backward * trains for g in groups])
        self.weights = _sums([min(g.backward_weights, g.backward) * trains for g in groups])
        self.optimizer = _sums([g.optimizer * trains for g in groups])
        self.resident = _sums([g.resident_bytes for g in groups])
        self.activations = _sums([g.activation_bytes * trains for g in groups])
        self.working = _maxima([g.working_bytes for g in groups])
        crossing = [(g.sent_bytes, g.sent_tensors) for g in groups[:-1]]
        crossing = [(0, 0), *(crossing if machine.ranks > 1 else [(0, 0)] * len(crossing)), (0, 0)]
        self.sent = np.array([size for size, _ in crossing], float)
        self.sending = np.array([_sending(machine.link, *each) for each in crossing])
        self._tabulate_shared(groups)

    def _tabulate_shared(self, groups: Sequence[OperatorGroup]) -> None:
        """Parameters that the same groups use are always on the same ranks, so they count
        as one."""
        users: dict[str, list[int]] = defaultdict(list)
        for index, group in enumerate(groups):
            for name in group.shared:
                users[name].append(index)
        sizes: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for name, indices in users.items():
            sizes[tuple(indices)].append(groups[indices[0]].shared[name])
        self.shared_bytes = np.array([sum(each) for each in sizes.values()], float)
        self.shared_uses = np.zeros((self.size + 1, len(sizes)), np.int32)
        self.all_reduce = np.zeros((self.machine.ranks + 1, len(sizes)))
        for column, (where, each) in enumerate(sizes.items()):
            self.shared_uses[np.array(where) + 1, column] = 1
            for ranks in range(2, self.machine.ranks + 1 if self.trains else 0):
                ring = sum(self.machine.link.seconds(size / ranks) for size in each)
                self.all_reduce[ranks, column] = 2 * (ranks - 1) * ring
        self.shared_uses = self.shared_uses.cumsum(0, dtype=np.int32)


class StageCosts:
    def __init__(self, model: GroupSums, bounds: Array, splits: bool) -> None:
        self.model, self.bounds = model, bounds
        machine = model.machine
        self.sending = model.sending[bounds]
        copying = self.sending[:-1] + self.sending[1:] if machine.cores_copy else 0.0
        overhead = machine.action_overhead + copying
        self.forward = self._of(model.forward) + overhead
        self.backward = self._of(model.backward) + overhead * model.trains
        weights = self._of(model.weights)
        self.split = self._split(weights) if splits else np.zeros(weights.shape, bool)
        self.inputs = self.backward - weights * self.split
        self.weights = (weights + machine.action_overhead) * self.split
        self.activations = self._of(model.activations)
        self.uses = self._of(model.shared_uses) > 0
        self.holds = self.by_rank(self.uses).any(0)
        self.shared_bytes = (self.holds * model.shared_bytes).sum(2)

    def by_rank(self, table: Array) -> Array:
        """The same table with its stages' rows as [loop, rank]."""
        ranks = self.model.machine.ranks
        return table.reshape(len(table) // ranks, ranks, *table.shape[1:])

    def optimizer(self) -> Array:
        shared = self.shared_bytes * self.model.machine.optimizer_per_byte * self.model.trains
        return self.by_rank(self._of(self.model.optimizer)).sum(0) + shared

    def all_reduce(self) -> Array:
        """The time to sum shared gradients, on the rank that takes longest."""
        seconds = np.take_along_axis(self.model.all_reduce, self.holds.sum(0), 0)
        return (self.holds * seconds).sum(2).max(0)

    def kept_bytes(self) -> Array:
        """Each stage's own weights, and its messages.

        The runtime has a receive buffer for every micro-batch, and keeps what it has sent until
        the step ends. Gradients double both.
        """
        model = self.model
        sent = model.sent[self.bounds]
        messages = (sent[:-1] + sent[1:]) * model.micro_batches * (1 + model.trains)
        return self._of(model.resident) + messages

    def working_bytes(self) -> Array:
        starts, ends = self.bounds[:-1], self.bounds[1:]
        level = np.frexp(ends - starts)[1] - 1
        table = self.model.working
        return np.maximum(table[level, starts], table[level, ends - (1 << level)])

    def _of(self, sums: Array) -> Array:
        at = sums[self.bounds]
        return at[1:] - at[:-1]

    def _split(self, weights: Array) -> Array:
        """Which stages split their backward pass. Stage 0 does not, as it has no input gradient to
        send early. Nor does a stage that has no weight gradients to defer."""
        split = weights > 0
        split[0] = False
        base = self.model.size + 1
        spans, where = np.unique(
            (self.bounds[:-1] * base + self.bounds[1:])[split], return_inverse=True
        )
        allowed = [self.model.can_split(*divmod(span, base)) for span in spans.tolist()]
        split[split.copy()] = np.array(allowed, bool)[where]
        return split


def _sums(values: Sequence[float]) -> Array:
    return np.cumsum([0.0, *values])


def _maxima(values: Sequence[float]) -> Array:
    """Row k holds the largest of the 2**k values from each place on."""
    rows = [np.array(values, float)]
    for level in range(len(values).bit_length() - 1):
        rows.append(np.maximum(rows[-1], np.roll(rows[-1], -(1 << level))))
    return np.array(rows)


def _sending(link: LinkCost, size: int, tensors: int) -> float:
    """Each tensor is a message of its own."""
    return tensors * link.seconds(size / tensors) if tensors else 0.0
