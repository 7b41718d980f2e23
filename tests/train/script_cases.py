"""Models, each with its loss and with what a script does before each step."""

import dataclasses
import functools
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

CASES = {}
SCHEDULE = {"step": 0}


def case(recordings):
    """How often the pass has to be recorded in four steps."""
    return lambda function: CASES.setdefault(function.__name__, (function, recordings))


class Net(nn.Module):
    def __init__(self, middle=lambda net, h: h, layer=None, **attributes):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(4, 4) for _ in range(4))
        self.middle, self.layer = middle, layer or nn.Tanh()
        vars(self).update(attributes)

    def forward(self, x):
        return self.d(self.c(self.middle(self, self.layer(self.b(self.a(x))))))


def mean_square(model, x):
    return model(x).square().mean()


def plain(model):
    return model, mean_square, lambda step: None


def scaled_by(read, write, **attributes):
    model = Net(lambda net, h: h * read(net), **attributes)
    return model, mean_square, lambda step: write(model, step // 2 + 1)


def warm_up():
    return SCHEDULE["step"] / 10


@case(2)
def config_object():
    config = SimpleNamespace(loss=SimpleNamespace(heat=1))
    return scaled_by(
        lambda net: net.config.loss.heat,
        lambda _, v: setattr(config.loss, "heat", v),
        config=config,
    )


@case(2)
def list_attribute():
    return scaled_by(lambda net: net.mix[0], lambda net, v: net.mix.__setitem__(0, v), mix=[1, 2])


@case(2)
def numpy_scalar():
    return scaled_by(lambda net: net.heat, lambda net, v: setattr(net, "heat", np.cos(v)))


@case(2)
def late_attribute():
    return scaled_by(
        lambda net: getattr(net, "heat", 1), lambda net, v: v > 1 and setattr(net, "heat", v)
    )


@case(2)
def class_attribute():
    class Config:
        heat = 1

    return scaled_by(lambda _: Config.heat, lambda _, v: setattr(Config, "heat", v))


@case(2)
def function_without_torch():
    return scaled_by(lambda _: warm_up(), lambda _, v: SCHEDULE.update(step=v))


@case(2)
def tensor_read_in_python():
    return scaled_by(
        lambda net: (net.heat * 2).item(), lambda net, v: net.heat.fill_(v), heat=torch.ones(())
    )


@case(1)
def tensor_as_scale():
    return scaled_by(lambda net: net.heat, lambda net, v: net.heat.fill_(v), heat=torch.ones(()))


@case(2)
def swapped_function():
    model = Net()
    return model, mean_square, lambda step: step == 2 and setattr(model, "layer", nn.GELU())


@case(2)
def loss_object():
    class Task:
        def __call__(self, model, x, power):
            return model(x).abs().pow(power).mean() * self.weight

    task = Task()
    loss = functools.partial(task, power=2)
    return Net(), loss, lambda step: vars(task).update(weight=1 + step // 2, unread=step)


@case(2)
def criterion_outside_the_model():
    huber = nn.HuberLoss()
    return (
        Net(),
        lambda model, x: huber(model(x), x),
        lambda step: setattr(huber, "delta", 0.1 + step // 2),
    )


@case(2)
def eval_and_train():
    model = Net(layer=nn.BatchNorm1d(4))
    return model, mean_square, lambda step: model.train(step < 2)


@case(1)
def metrics_and_a_counter():
    history, meter = [], SimpleNamespace(sum=0.0)

    def loss(model, x):
        total = model(x).sum()
        history.append(total.item())
        meter.sum += total.item()
        return total * len(history) + meter.sum

    return Net(), loss, lambda step: None


@case(1)
def tensor_counter():
    def middle(net, h):
        h = -h if net.calls > 2 else h
        net.calls += 1
        return h

    return plain(Net(middle, calls=torch.zeros(())))


@case(1)
def numpy_layer_drop():
    return plain(
        Net(lambda net, h: h * 2 if net.rng.random() < 0.05 else h, rng=np.random.default_rng(0))
    )


@case(1)
def own_generator():
    def middle(net, h):
        return net.c(h + torch.rand(4, generator=net.rng)) + torch.rand(4, generator=net.rng)

    return plain(Net(middle, rng=torch.Generator().manual_seed(1)))


@case(1)
def sum_in_a_tensor_from_numpy():
    def loss(model, x):
        total = torch.from_numpy(np.zeros((), np.float32))
        total += mean_square(model, x)
        return total

    return Net(), loss, lambda step: None


@case(1)
def number_set_by_an_eager_module():
    class Gate(nn.Linear):
        def forward(self, x):
            self.largest = x.max().item()
            return super().forward(x)

    return plain(Net(lambda net, h: h * net.layer.largest, Gate(4, 4)))


@case(1)
def hook_after_a_use():
    def middle(net, h):
        other = net.a(h)
        h.register_hook(lambda grad: grad * 3)
        return h + other

    return plain(Net(middle))


@case(1)
def packed_sequences():
    class Reader(nn.LSTM):
        def forward(self, x, lengths):
            steps = x[:, None].expand(-1, 6, -1)
            packed = pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False)
            out, (last, _) = super().forward(packed)
            out = pad_packed_sequence(out, batch_first=True)[0]
            return out.sum(1) / out.shape[1] + last[0]

    model = Net(lambda net, h: net.reader(h, (h > 0).sum(1) + 1))
    model.reader = Reader(4, 4, batch_first=True)
    return plain(model)


@case(1)
def packed_and_padded():
    def middle(net, h):
        lengths = (h > 0).sum(1).sort(descending=True).values + 1
        rows = pack_padded_sequence(h.expand(6, -1, -1), lengths).data
        return h * rows.sum() / len(rows)

    return plain(Net(middle))


@case(1)
def inference_mode():
    def middle(net, h):
        with torch.inference_mode():
            target = net.c(h).mean(0)
        return h - target.clone()

    return plain(Net(middle))


@case(1)
def graph_breaks():
    @torch.compiler.disable
    def middle(net, h):
        torch._dynamo.graph_break()
        return F.gelu(h)

    return plain(Net(middle))


@case(1)
def functions_of_every_style():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(x, factor):
            return x.mul_(factor), "text", x.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_dirty(inputs[0])
            ctx.mark_non_differentiable(output[2])

        @staticmethod
        def backward(ctx, grad, *_):
            return grad * 5, None

    def middle(net, h):
        changed, _, place = Doubled.apply(h, 2)
        return net.a(changed) + h * place / 20

    return plain(Net(middle, nn.Identity()))


@case(1)
def encoder_with_a_mask_buffer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    model = Net(lambda net, h: net.encoder(h, net.mask))
    model.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))
    return plain(model)


@case(1)
def numpy_before_a_branch():
    def middle(net, h):
        h = net.a(h + torch.from_numpy(np.ones(4, np.float32)))
        return h if h.mean() > 0 else -h

    return plain(Net(middle))


@case(1)
def loop_of_any_length():
    def middle(net, h):
        for _ in range(int(h.abs().sum()) % 3):
            h = net.a(h).tanh()
        return h

    return plain(Net(middle))


@case(1)
def remembered_state():
    class Memory(nn.GRUCell):
        state = None

        def forward(self, x):
            out = super().forward(x, self.state)
            self.state = out.detach()
            return out

    model = Net(layer=Memory(4, 4))
    return model, mean_square, lambda step: step == 2 and setattr(model.layer, "state", None)


@case(1)
def routed_experts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(4, 3)
            self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            share, chosen = self.gate(x).softmax(1).max(1)
            self.balance, out = share.square().mean(), torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                if len(rows := torch.where(chosen == number)[0]):
                    out.index_add_(0, rows, expert(x[rows]) * share[rows, None])
            return out

    return Net(layer=Experts()), lambda m, x: mean_square(m, x) + m.layer.balance, lambda _: None


@case(1)
def warm_up_by_a_counter():
    class Warmed(Net):
        def forward(self, x):
            out = super().forward(x)
            self.calls += 1
            return out

    return plain(Warmed(lambda net, h: h if net.calls < 3 else -h, calls=0))


@case(2)
def checked_for_nan():
    def middle(net, h):
        h = h * net.heat
        h = h / h.norm()
        assert not h.isnan().any()
        return h

    model = Net(middle)
    return model, mean_square, lambda step: setattr(model, "heat", 1 + step // 2)


@case(2)
def frozen_later():
    model = Net()
    return model, mean_square, lambda step: model.a.requires_grad_(step < 2)


@case(1)
def single_layer():
    return plain(nn.Linear(4, 4))


Pair = namedtuple("Pair", "rows weight")


@dataclasses.dataclass
class Sample:
    pair: Pair
    scale: float = dataclasses.field(repr=False)


def ragged_batches(count):
    """Each has another length, and a number that its `repr` does not show."""
    sizes = torch.randint(2, 5, (count,)).tolist()
    return [Sample(Pair(torch.randn(n, 4), torch.rand(n)), i / 2) for i, n in enumerate(sizes, 1)]


def weighted(model, sample):
    rows, weight = sample.pair
    return sample.scale * (model(rows).square().mean(1) * weight).sum(), len(rows)
