"""Adds up the useful FLOPs of operator calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train.flops import formulas, torch_private
from steplab.train.flops.attention import AttentionFlops
from steplab.train.flops.calls import CountedCall, Known
from steplab.train.flops.copies import UNDECIDED, ReplicatedCalls
from steplab.train.flops.experts import ExpertFlops

_UNKNOWN_MASK = (
    "the values of an attention mask or bias are unknown without running the model, so FLOP/s "
    "also counts positions that it may mask out"
)


class FlopTally:
    def __init__(
        self, known: Known = lambda tensor: True, group: dist.ProcessGroup | None = None
    ) -> None:
        """`group` are the ranks that share one stage of one replica, if there are several."""
        self.attention, self.experts = AttentionFlops(known), ExpertFlops(known)
        self._calls: list[CountedCall] = []
        self._by_node: dict[int, CountedCall] = {}
        self.uncounted: set[str] = set()
        """The operators that may be costly and have no formula."""
        self._replicated = ReplicatedCalls(group) if group else None
        self._undecided = False
        self._collected: list[list[CountedCall]] = []

    @contextmanager
    def collecting(self) -> Iterator[list[CountedCall]]:
        """Yields a list that receives the calls made inside."""
        self._collected.append([])
        try:
            yield self._collected[-1]
        finally:
            self._collected.pop()

    def share_out_copies(self) -> None:
        """Makes the group's totals add up to the unsplit model's. All its ranks must call it."""
        if self._replicated:
            self._undecided = self._replicated.finish()

    @property
    def total(self) -> int:
        return round(sum(call.useful for call in self._calls))

    def notes(self) -> Iterator[str]:
        if self.uncounted:
            names = ", ".join(sorted(self.uncounted))
            yield f"FLOP/s and utilisation leave out operators that have no FLOP count: {names}"
        if self.attention.guessed:
            yield _UNKNOWN_MASK
        if self._undecided:
            yield UNDECIDED

    def see(self, func: Any, args: Any, kwargs: Any, result: Any, repeated: bool = False) -> None:
        """Counts one operator call.

        A call that a checkpoint has `repeated` is not counted. Its masks are still tracked, because
        a reentrant checkpoint differentiates the second run.
        """
        call = self._counted(func, args, kwargs, result)
        if call and not repeated:
            self._calls.append(call)
        if call:
            self._note(call, result)
        node = torch_private.running_node_number()
        if node is None or repeated:
            self.attention.see(func, args, kwargs, result, call)
            self.experts.see(func, args, kwargs, result, call)
            if call and _has_node(args):
                self._by_node[torch_private.last_node_number()] = call
        elif call and (forward := self._by_node.get(node)):
            # Each thread numbers its own nodes, so the number alone might be another call's.
            call.forward = forward if call.flops in (forward.flops, 2 * forward.flops) else None

    def _note(self, call: CountedCall, result: Any) -> None:
        for calls in self._collected:
            calls.append(call)
        if self._replicated:
            self._replicated.see(call, result)

    def _counted(self, func: Any, args: Any, kwargs: Any, result: Any) -> CountedCall | None:
        if formulas.has_formula(func) and not any(map(_is_sparse, args)):
            return CountedCall(formulas.operator_flops(func, args, kwargs, result))
        if formulas.may_be_costly(name := torch_private.name_of(func)):
            self.uncounted.add(f"{name} (sparse)" if formulas.has_formula(func) else name)
        return None


def _has_node(args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and "sparse" in str(value.layout)
