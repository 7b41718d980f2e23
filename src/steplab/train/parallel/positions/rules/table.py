"""The rules, by the name of the torch function or tensor method."""

from collections.abc import Callable
from typing import Any

from steplab.train.parallel.positions.split_tensor import TorchCall

Rule = Callable[[TorchCall], Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for these names, which are separated by spaces."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
