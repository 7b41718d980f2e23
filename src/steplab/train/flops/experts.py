"""Finds the part of a mixture of experts that is for the tokens' own experts.

Most implementations compute nothing else. A grouped product may have rows beyond its last group.
And some, such as Llama 4's, run every expert on every token in one batched product, and multiply
its input or its output by gates that are zero for all but the top k.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from steplab.train.flops import torch_private
from steplab.train.flops.calls import BATCHED, Counted, Known, Marks, keeps_positions
from steplab.train.flops.formulas import GROUPED

_SCATTERS = ("aten::scatter", "aten::scatter_")
_MULTIPLIES = ("aten::mul", "aten::mul_")


@dataclass(frozen=True)
class _Choice:
    """The indices of a top k, the gates that they are spread into, or tokens times those gates."""

    chosen: int
    experts: int
    spread: bool = False


@dataclass(frozen=True)
class _Outputs:
    """What batched products over so many matrices have made."""

    products: tuple[Counted, ...]
    experts: int


class Experts:
    def __init__(self, known: Known) -> None:
        self._known = known
        self._choices: Marks[_Choice] = Marks()
        self._outputs: Marks[_Outputs] = Marks()

    def see(self, func: Any, args: Any, kwargs: Any, result: Any, call: Counted | None) -> None:
        name = torch_private.name_of(func)
        if call and name in GROUPED:
            ends = torch_private.by_name(func, args, kwargs).get("offs")
            self._grouped(args[0], args[1], ends, call)
        elif call and name in BATCHED:
            self._product(args[name == "aten::baddbmm"], result, call)
        elif name == "aten::topk" and args[0].ndim:
            experts = args[0].shape[args[2] if len(args) > 2 else -1]
            self._choices.put(result[1], _Choice(args[1], experts))
        elif name in _SCATTERS:
            choice = self._choices.get(args[2])
            if choice and args[0].shape[args[1]] == choice.experts:
                self._choices.put(result, replace(choice, spread=True))
        elif (self._choices or self._outputs) and keeps_positions(func):
            self._follow(name, args, result)

    def _grouped(self, left: Tensor, right: Tensor, ends: Tensor | None, call: Counted) -> None:
        shared = right.shape[-1] if left.ndim == 3 else left.shape[right.ndim == 2]
        if ends is not None and len(ends) and shared and self._known(ends):
            call.share = Fraction(min(int(ends[-1]), shared), shared)

    def _product(self, left: Tensor, result: Tensor, call: Counted) -> None:
        choice, earlier = self._choices.get(left), self._outputs.get(left)
        if choice and choice.spread and choice.experts == len(left):
            call.share = Fraction(choice.chosen, choice.experts)
            self._choices.put(result, choice)
        else:
            before = earlier.products if earlier and earlier.experts == len(left) else ()
            self._outputs.put(result, _Outputs((*before, call), len(left)))

    def _follow(self, name: str, args: Any, result: Any) -> None:
        gates = next((each for each in self._choices.among(args) if each.spread), None)
        outputs = self._outputs.among(args)
        if gates and outputs and name in _MULTIPLIES:
            for each in outputs[0].products if outputs[0].experts == gates.experts else ():
                each.share = Fraction(gates.chosen, gates.experts)
        elif gates:
            self._choices.put(result, gates)
        elif outputs:
            products = dict.fromkeys(each for part in outputs for each in part.products)
            self._outputs.put(result, _Outputs(tuple(products)[-3:], outputs[0].experts))
