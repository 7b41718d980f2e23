"""Whether a micro-batch takes the path that a graph was recorded on."""

from collections.abc import Callable
from typing import Any

import torch

from steplab.train.batches import tensors_in
from steplab.train.pipeline import program
from steplab.train.pipeline.capture import Subject
from steplab.train.pipeline.graph import Graph, Guard, Node


class Guards:
    def __init__(self, graph: Graph, subject: Subject) -> None:
        self._subject = subject
        device = subject.weights.device.type
        self._programs = [
            (guard, program.write(graph, _ancestors(graph, guard), guard.node.arguments, device))
            for guard in graph.guards
        ]

    def admit(self, batch: Any, place: Callable[[Any], Any]) -> bool:
        leaves = tensors_in(batch)
        for guard, written in self._programs:
            given = [
                v.constant if v.leaf is None else place(leaves[v.leaf]) for v in written.arguments
            ]
            with torch.no_grad(), self._subject.surround():
                args, kwargs = written.function([tensor.clone() for tensor in given], None)
                if guard.node.target(*args, **kwargs) != guard.answer:
                    return False
        return True


def _ancestors(graph: Graph, guard: Guard) -> list[Node]:
    needed, found = {value.memory for value in guard.node.inputs}, []
    for node in reversed(graph.nodes[: guard.position]):
        if any(value.memory in needed for value in (*node.outputs, *node.writes)):
            needed.update(value.memory for value in node.inputs)
            found.append(node)
    return found[::-1]
