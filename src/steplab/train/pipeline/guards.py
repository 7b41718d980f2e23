"""Checks, before a step, that a micro-batch takes the branches that a graph recorded."""

from collections.abc import Callable
from typing import Any

import torch

from steplab.train.batches import tensors_in
from steplab.train.pipeline import codegen
from steplab.train.pipeline.capture import CaptureTarget
from steplab.train.pipeline.graph import CapturedGraph, Value


class Guards:
    def __init__(self, graph: CapturedGraph, target: CaptureTarget) -> None:
        self._target = target
        device = target.weights.device.type
        self._programs = [
            (guard, codegen.write(graph, graph.ancestors(guard), guard.node.arguments, device))
            for guard in graph.guards
        ]

    def hold_for(self, batch: Any, place: Callable[[Any], Any]) -> bool:
        """Recomputes each value that the recorded pass read into Python, and compares it."""
        leaves = tensors_in(batch)
        for guard, written in self._programs:
            given = [
                self._fixed(v) if v.batch_index is None else place(leaves[v.batch_index])
                for v in written.arguments
            ]
            with torch.no_grad(), self._target.autocast():
                args, kwargs = written.function([tensor.clone() for tensor in given], None)
                if guard.node.target(*args, **kwargs) != guard.answer:
                    return False
        return True

    def _fixed(self, value: Value) -> Any:
        weights = self._target.weights
        return weights[value.state].to(weights.device) if value.state else value.constant
