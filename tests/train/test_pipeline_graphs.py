"""Seeded random graphs, cut at random legal points, give eager's gradients and buffers."""

import copy
import random
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from torch import nn

from steplab.train.pipeline.capture import CaptureTarget, capture
from steplab.train.pipeline.cuts import Cuts
from steplab.train.pipeline.placement import never_reached
from steplab.train.pipeline.stage import NodeRange, SharedPassState, StageModule
from steplab.train.pipeline.weights import Weights
from steplab.train.rng import get_rng_state

CPU = torch.device("cpu")


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad / 2)


def overwrite_part(net, a, b):
    a[:2] += b.detach()[2:].clone()
    return a


OPERATIONS = [
    *[lambda net, a, b, i=i: net.layers[i](a.clone()) for i in range(4)],
    lambda net, a, b: a.clone() @ net.layers[0].weight.t(),
    lambda net, a, b: a + b,
    lambda net, a, b: a.tanh() * b.sigmoid(),
    lambda net, a, b: a.t(),
    lambda net, a, b: a[:1].expand(4, 4) + 0,
    lambda net, a, b: a.view_as(b),
    lambda net, a, b: torch.cat(a.chunk(2)[::-1]),
    lambda net, a, b: a.detach() + 0,
    lambda net, a, b: a.mul_(1.5),
    lambda net, a, b: a.add_(b.clone()),
    overwrite_part,
    lambda net, a, b: net.norm(a.clone()),
    lambda net, a, b: nn.functional.dropout(a, 0.3) + 0,
    lambda net, a, b: Halved.apply(a),
    lambda net, a, b: a.clone().max(0).values + b,
    lambda net, a, b: a.masked_fill(b > 0, 0.5),
]


class RandomNet(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.layers[3].requires_grad_(rng.random() < 0.5)
        self.norm = nn.BatchNorm1d(4)
        self.steps = [
            (rng.choice(OPERATIONS), rng.randint(max(0, i - 3), i + 1), rng.randint(0, i + 1))
            for i in range(rng.randint(6, 16))
        ]

    def forward(self, x):
        values = [x, self.layers[1](x.clone())]
        for operation, a, b in self.steps:
            values.append(operation(self, values[a], values[b]))
        return sum(value.sin().mean() for value in values[1::2] + values[-1:])


def run_in_stages(model, x, rng):
    """As the runtime does it: each stage gets leaves of its own, and hands their gradients back."""
    target = CaptureTarget(Weights(model, CPU), lambda model, x: model(x), nullcontext, set())
    cuts = Cuts(capture(target, [x])[0])
    boundaries = [
        0,
        *sorted(rng.sample(cuts.legal, min(len(cuts.legal), rng.randint(1, 5)))),
        cuts.end,
    ]
    passes, messages, ran = (
        SharedPassState([x], [get_rng_state()], lambda loss: loss, lambda t: t),
        [],
        [],
    )
    for start, end in pairwise(boundaries):
        stage = StageModule(NodeRange(target, cuts, start, end), CPU, CPU, start == 0, splits=False)
        stage.begin(stage.node_range, passes, [])
        torch.manual_seed(start + 1000)  # another process has other random numbers
        examples = stage.examples(True, True)[0]
        received = [
            t.detach().clone().requires_grad_(e.requires_grad)
            for t, e in zip(messages, examples, strict=False)
        ]
        messages = stage(*received)
        ran.append((received, messages))
    grads = [torch.ones_like(messages[0])]
    for received, sent in reversed(ran):
        pairs = [(t, g) for t, g in zip(sent, grads, strict=True) if t.requires_grad]
        torch.autograd.backward([t for t, _ in pairs], [g for _, g in pairs])
        grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in received]
    for name in never_reached(cuts, target.weights):
        target.weights[name].grad = None
    return messages[0], len(boundaries) - 1


@pytest.mark.parametrize(
    "seeds", [[*range(40), 107, 131, 275], pytest.param(range(40, 1000), marks=pytest.mark.slow)]
)
def test_random_graphs_cut_at_random(seeds):
    stages = 0
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        whole, x = RandomNet(rng).double(), torch.randn(4, 4, dtype=torch.float64)
        split = copy.deepcopy(whole)
        torch.manual_seed(seed)
        expected = whole(x.clone())
        expected.backward()
        torch.manual_seed(seed)
        loss, count = run_in_stages(split, x.clone(), rng)
        stages += count
        torch.testing.assert_close(loss, expected, msg=f"seed {seed}")
        for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, msg=f"seed {seed}: {name}")
        torch.testing.assert_close(split.state_dict(), whole.state_dict(), msg=f"seed {seed}")
    assert stages > 3 * len(seeds)
