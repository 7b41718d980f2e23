"""The ways in which a module of stacked experts is called.

Each interface turns a call into rows that are sorted by expert, and turns the rows that a rank has
received into a call of the module's own `forward`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Forward = Callable[..., Tensor]
_TRIAL_TOKENS = 12


@dataclass(frozen=True)
class RoutedRows:
    """A call as one row for each token and chosen expert, sorted by expert."""

    tensors: tuple[Tensor, ...]
    """The hidden states, and the routing weights if the module takes them."""
    counts: Tensor
    """The rows of each expert, then those that the module ignores, then those with a bad index."""
    restore: Callable[[Tensor], Tensor]
    """Makes the call's result from the experts' outputs. Ignored rows have no output."""


@dataclass(frozen=True)
class ExpertsInterface:
    experts: int
    width: int
    """The size of one input row."""

    arguments = 1
    tensors_per_row = 1

    def example(self, choices: int) -> tuple[Any, ...]:
        """Random arguments, with uneven experts if the interface allows them."""
        raise NotImplementedError

    def route(self, *args: Any) -> RoutedRows:
        raise NotImplementedError

    def run(self, forward: Forward, tensors: Sequence[Tensor], counts: Tensor) -> Tensor:
        """One output for each row. `counts`, on the host, has the rows that each rank sent for each
        local expert, which is also the order of the rows."""
        raise NotImplementedError


@dataclass(frozen=True)
class TopKInterface(ExpertsInterface):
    """`forward(hidden, indices, weights)` returns each token's weighted sum over its experts."""

    weights_first: bool = False
    batched: bool = False
    """Whether the module needs a batch dimension before that of the tokens."""
    flattens: bool = False
    """Whether it returns a matrix even if `hidden` has more dimensions."""
    ignored: tuple[int, ...] = ()
    """The indices outside the experts' range that stand for no expert."""

    arguments = 3
    tensors_per_row = 2

    def example(self, choices: int) -> tuple[Any, ...]:
        scores = torch.rand(_TRIAL_TOKENS, self.experts)
        scores[:, -1] += 1  # every token goes to one expert, which shows a limit on its capacity
        indices = scores.topk(min(choices, self.experts)).indices
        hidden = torch.randn(_TRIAL_TOKENS, self.width)
        return self.call(hidden, indices, torch.rand(indices.shape) + 0.1)

    def call(self, hidden: Tensor, indices: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Matrices as the module's arguments."""
        given = (hidden, weights, indices) if self.weights_first else (hidden, indices, weights)
        return tuple(each[None] for each in given) if self.batched else given

    def route(self, *args: Any) -> RoutedRows:
        hidden, indices, weights = args
        if self.weights_first:
            indices, weights = weights, indices
        tokens = hidden.flatten(0, -2)
        choices = indices.numel() // len(tokens) if len(tokens) else 1
        bins, order = self._bins(indices.flatten().long()).sort(stable=True)
        leading = tokens.shape[:1] if self.flattens else hidden.shape[:-1]

        def restore(outputs: Tensor) -> Tensor:
            width = outputs.shape[-1]
            slots = outputs.new_zeros(len(order), width)
            slots = slots.index_copy_(0, order[: len(outputs)], outputs)
            # Autocast would make the sum fp32 on a GPU.
            return slots.view(*leading, choices, width).sum(-2, dtype=outputs.dtype)

        counts = bins.new_zeros(self.experts + 2).scatter_add_(0, bins, torch.ones_like(bins))
        return RoutedRows(
            (tokens[order // choices], weights.reshape(-1, 1)[order]), counts, restore
        )

    def _bins(self, indices: Tensor) -> Tensor:
        bins = indices.where((indices >= 0) & (indices < self.experts), self.experts + 1)
        for index in self.ignored:
            bins = bins.masked_fill(indices == index, self.experts)
        return bins

    def run(self, forward: Forward, tensors: Sequence[Tensor], counts: Tensor) -> Tensor:
        rows, weights = tensors
        indices = _expert_of_each_row(counts, rows)[:, None]
        return forward(*self.call(rows, indices, weights)).flatten(0, -2)


@dataclass(frozen=True)
class CountedInterface(ExpertsInterface):
    """`forward(rows, counts)` takes rows that are sorted by expert, and how many each has."""

    takes_list: bool = False

    arguments = 2

    def example(self, choices: int) -> tuple[Any, ...]:
        counts = torch.randint(3, (self.experts,))
        counts[-1] = _TRIAL_TOKENS
        return self._call(torch.randn(int(counts.sum()), self.width), counts)

    def _call(self, rows: Tensor, counts: Tensor) -> tuple[Any, ...]:
        return rows, counts.tolist() if self.takes_list else counts.to(rows.device)

    def route(self, *args: Any) -> RoutedRows:
        rows, counts = args[0], torch.as_tensor(args[1], device=args[0].device).long()
        uncounted = (len(rows) - counts.sum()).abs()
        counts = torch.cat([counts, counts.new_zeros(1), uncounted[None]])
        return RoutedRows((rows,), counts, lambda outputs: outputs)

    def run(self, forward: Forward, tensors: Sequence[Tensor], counts: Tensor) -> Tensor:
        return _by_expert(
            lambda rows: forward(*self._call(rows, counts.sum(0))), tensors[0], counts
        )


@dataclass(frozen=True)
class DenseInterface(ExpertsInterface):
    """`forward(rows)` takes the same number of rows for each expert in turn, as in Llama 4."""

    batched: bool = False
    """Whether the experts are a dimension of the input."""

    def example(self, choices: int) -> tuple[Any, ...]:
        rows = torch.randn(self.experts, 1 + choices, self.width)
        return (rows if self.batched else rows.flatten(0, 1),)

    def route(self, *args: Any) -> RoutedRows:
        rows = args[0].flatten(0, -2)
        each, rest = divmod(len(rows), self.experts)
        counts = torch.tensor([each] * self.experts + [0, rest], device=rows.device)
        leading = args[0].shape[:-1] if self.batched else rows.shape[:1]
        return RoutedRows((rows,), counts, lambda outputs: outputs.unflatten(0, leading))

    def run(self, forward: Forward, tensors: Sequence[Tensor], counts: Tensor) -> Tensor:
        def on_sorted(rows: Tensor) -> Tensor:
            experts = counts.shape[1]
            given = rows.unflatten(0, (experts, len(rows) // experts)) if self.batched else rows
            return forward(given).flatten(0, -2)

        return _by_expert(on_sorted, tensors[0], counts)


def _expert_of_each_row(counts: Tensor, rows: Tensor) -> Tensor:
    ranks, experts = counts.shape
    numbers = torch.arange(experts, device=rows.device).repeat(ranks)
    repeats = counts.flatten().to(rows.device, non_blocking=True)
    return numbers.repeat_interleave(repeats, output_size=len(rows))


def _by_expert(function: Forward, rows: Tensor, counts: Tensor) -> Tensor:
    """Calls it on the rows sorted by expert, and returns its outputs in the rows' own order."""
    order = _expert_of_each_row(counts, rows).argsort(stable=True)
    return function(rows.index_select(0, order)).index_select(0, order.argsort())
