"""Finds the fraction of a mixture of experts' FLOPs that goes to each token's chosen experts.

Most implementations compute nothing else, but there are three exceptions. A grouped product may
have unused rows after its last group. Some models, such as Llama 4, run every expert on every token
in one batched product, and multiply its input or output by gates that are zero outside the top k.
Others do the same in a loop over the experts, and gate each output or a stack of them.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from steplab.train.flops import torch_private
from steplab.train.flops.calls import BATCHED, CountedCall, Known, StorageMarks, keeps_positions
from steplab.train.flops.formulas import GROUPED

_SCATTERS = ("aten::scatter", "aten::scatter_")
_SINGLE = ("aten::mm", "aten::addmm")
_JOINS = ("aten::stack", "aten::cat")
_MAX_PRODUCTS_PER_EXPERT = 3  # products, as in a gated MLP
_MULTIPLIES = ("aten::mul", "aten::mul_")


@dataclass(frozen=True)
class _Choice:
    """Marks top-k indices, the gates that they are scattered into, or tokens times those gates."""

    chosen: int
    experts: int
    spread: bool = False
    tokens: int = 0


@dataclass(frozen=True)
class _ExpertOutputs:
    """Marks the result of batched products over `experts` matrices, or a stack of that many
    outputs."""

    products: tuple[CountedCall, ...]
    experts: int


class ExpertFlops:
    def __init__(self, known: Known) -> None:
        self._known = known
        self._choices: StorageMarks[_Choice] = StorageMarks()
        self._outputs: StorageMarks[_ExpertOutputs] = StorageMarks()
        self._single: StorageMarks[tuple[CountedCall, ...]] = StorageMarks()
        """For each tensor, the last few unbatched products that led to it since the latest top-k.
        """
        self._latest: _Choice | None = None

    def see(self, func: Any, args: Any, kwargs: Any, result: Any, call: CountedCall | None) -> None:
        name = torch_private.name_of(func)
        if call and name in GROUPED:
            ends = torch_private.by_name(func, args, kwargs).get("offs")
            self._grouped(args[0], args[1], ends, call)
        elif call and name in BATCHED:
            if not self._weighs(args[-2:]):
                self._product(args[name == "aten::baddbmm"], result, call)
        elif call and name in _SINGLE and self._latest:
            self._single.put(
                result, (*(self._single.get(args[-2]) or ()), call)[-_MAX_PRODUCTS_PER_EXPERT:]
            )
        elif name in _JOINS and self._is_of_all_experts(args[0]):
            products = (each for part in self._single.among(args) for each in part)
            self._outputs.put(result, _ExpertOutputs(tuple(products), len(args[0])))
        elif name == "aten::sum" and (gates := self._gates(args)):
            if result.numel() == gates.tokens * gates.experts:  # of a one-hot row for each choice
                self._choices.put(result, gates)
        elif name == "aten::_softmax" and (gates := self._gates(args)):
            if not (self._known(result) and result.all()):  # the other scores were -inf
                self._choices.put(result, gates)
        elif name == "aten::topk" and args[0].ndim:
            experts = args[0].shape[args[2] if len(args) > 2 else -1]
            self._latest = _Choice(args[1], experts, tokens=args[0].numel() // max(1, experts))
            self._choices.put(result[1], self._latest)
            self._single = StorageMarks()
        elif name in _SCATTERS:
            choice = self._choices.get(args[2])
            if choice and args[0].shape[args[1]] == choice.experts:
                self._choices.put(result, replace(choice, spread=True))
        elif (self._choices or self._outputs or self._single) and keeps_positions(func):
            self._follow_single(name, args, result)
            self._follow(name, args, result)

    def see_all_experts(
        self, rows: Tensor, experts: int, result: Tensor, calls: list[CountedCall]
    ) -> None:
        """Takes calls that stand for a batched product over all the experts, as under ep."""
        choice = self._choices.get(rows)
        if choice and choice.spread and choice.experts == experts:
            for call in calls:
                call.share = Fraction(choice.chosen, experts)
            self._choices.put(result, choice)
        else:
            self._outputs.put(result, _ExpertOutputs(tuple(calls), experts))

    def _grouped(self, left: Tensor, right: Tensor, ends: Tensor | None, call: CountedCall) -> None:
        shared = right.shape[-1] if left.ndim == 3 else left.shape[right.ndim == 2]
        if ends is not None and len(ends) and shared and self._known(ends):
            call.share = Fraction(min(int(ends[-1]), shared), shared)

    def _product(self, left: Tensor, result: Tensor, call: CountedCall) -> None:
        choice, earlier = self._choices.get(left), self._outputs.get(left)
        if choice and choice.spread and choice.experts == len(left):
            call.share = Fraction(choice.chosen, choice.experts)
            self._choices.put(result, choice)
        else:
            before = earlier.products if earlier and earlier.experts == len(left) else ()
            self._outputs.put(result, _ExpertOutputs((*before, call), len(left)))

    def _gates(self, args: Any) -> _Choice | None:
        return next((each for each in self._choices.among(args) if each.spread), None)

    def _is_of_all_experts(self, parts: Any) -> bool:
        marks = self._single.among([parts])
        distinct = {products[-1] for products in marks}
        return self._latest is not None and len(distinct) == len(parts) == self._latest.experts

    def _weighs(self, factors: Any) -> bool:
        """Whether this product sums the experts' outputs by their gates, as an einsum may."""
        gates, outputs = self._gates(factors), self._outputs.among(factors)
        if not (gates and outputs and outputs[0].experts == gates.experts == factors[0].shape[-1]):
            return False
        for each in outputs[0].products:
            each.share = Fraction(gates.chosen, gates.experts)
        return True

    def _follow_single(self, name: str, args: Any, result: Any) -> None:
        products = dict.fromkeys(each for part in self._single.among(args) for each in part)
        gates = self._gates(args)
        if not gates and products:
            self._single.put(result, tuple(products)[-_MAX_PRODUCTS_PER_EXPERT:])
        elif gates and name in _MULTIPLIES and any(self._is_column(each, gates) for each in args):
            for each in products:
                each.share = Fraction(gates.chosen, gates.experts)

    def _is_column(self, value: Any, gates: _Choice) -> bool:
        """Whether it is one expert's gate for every token."""
        return self._choices.get(value) == gates and value.numel() == gates.tokens

    def _follow(self, name: str, args: Any, result: Any) -> None:
        gates, outputs = self._gates(args), self._outputs.among(args)
        if gates and outputs and name in _MULTIPLIES:
            for each in outputs[0].products if outputs[0].experts == gates.experts else ():
                each.share = Fraction(gates.chosen, gates.experts)
        elif gates:
            self._choices.put(result, gates)
        elif len(outputs) == 1:
            self._outputs.put(result, outputs[0])
        elif outputs:
            products = dict.fromkeys(each for part in outputs for each in part.products)
            last = tuple(products)[-_MAX_PRODUCTS_PER_EXPERT:]
            self._outputs.put(result, _ExpertOutputs(last, outputs[0].experts))
