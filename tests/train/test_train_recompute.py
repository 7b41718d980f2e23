"""Recomputation saves fewer activations for backward, and changes nothing else."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from train_cases import batches, gradients, sgd

from steplab import Trainer, Unsupported, Workload
from steplab.train.compiler import compile_stats


def unit():
    return [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()]


def chain():
    return nn.Sequential(*unit(), *unit(), *unit())


class Looped(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.stem = nn.Conv2d(4, 4, 1)
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) + x  # after an in-place block, this x is the overwritten one
        return x


class Overwrites(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class Joins(nn.Sequential):
    def forward(self, features):
        return super().forward(sum(features))


class Dense(Looped):
    def forward(self, x):
        features = [self.stem(x)]
        for block in self.blocks:
            features.append(block(features))
        return features[-1]


def spectral():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)), *unit())


MODELS = {
    "chain": chain,
    "starts in place": lambda: Looped(lambda: nn.Sequential(nn.ReLU(inplace=True), *unit())),
    "overwrites its input": lambda: Looped(lambda: Overwrites(*unit())),
    "growing list": lambda: Dense(lambda: Joins(*unit())),
    "reads its buffers": lambda: Looped(spectral),
}


def images(model):
    return Workload(model, lambda n: torch.randn(n, 4, 8, 8), lambda m, x: m(x).sin().mean(), sgd)


def train(workload, **keys):
    """What two steps leave, and the bytes that the last one kept for its backward pass."""
    data, kept = batches(workload, 8, steps=2), {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    trainer = Trainer(workload, batch=8, **keys)
    trainer.step(data[0])
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = trainer.step(data[1])
    return (loss, gradients(trainer.model), trainer.state_dict()), sum(kept.values())


def assert_same_with_less_memory(workload, **keys):
    expected, plain_bytes = train(workload)
    actual, recomputed_bytes = train(workload, recompute=True, **keys)
    assert_close(actual, expected)
    assert recomputed_bytes < 0.6 * plain_bytes


@pytest.mark.parametrize("name", MODELS)
def test_same_gradients_and_buffers(name):
    assert_same_with_less_memory(images(MODELS[name]))


@pytest.mark.parametrize("name", ["chain", "starts in place", "growing list"])
def test_under_a_compiler(name):
    def without_dropout():
        model = MODELS[name]()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model

    assert_same_with_less_memory(images(without_dropout), compile="aot_eager")


def test_a_side_effect_in_a_block_does_not_break_the_graph():
    class Notes(nn.Sequential):
        def forward(self, x):
            self.shape = x.shape
            return super().forward(x)

    before = compile_stats()[1]
    workload = images(lambda: Looped(lambda: Notes(*unit()[:3])))
    assert_same_with_less_memory(workload, compile="aot_eager")
    assert compile_stats()[1] == before + 1


def test_transformer_with_a_key_value_cache():
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=3, n_embd=16, n_head=2, vocab_size=20, use_cache=True)
    workload = Workload(
        lambda: GPT2LMHeadModel(config),
        lambda n: BatchEncoding({"input_ids": torch.randint(20, (n, 12))}),
        lambda model, batch: model(**batch, labels=batch.input_ids).loss,
        sgd,
    )
    assert_same_with_less_memory(workload)
    assert Trainer(workload, batch=2, accum=2).step(workload.batch(4)).isfinite()


class Noisy(nn.Sequential):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x) * (random.random() + (self.calls > 1 and np.random.rand()))


def test_python_s_and_numpy_s_random_numbers_are_drawn_once():
    assert_same_with_less_memory(images(lambda: Looped(lambda: Noisy(*unit()))))


@pytest.mark.parametrize("compile", ["none", "aot_eager"])
def test_a_closure_and_a_generator_advance_once(compile):
    def model():
        calls, generator = [0], torch.Generator().manual_seed(0)

        class Counts(nn.Sequential):
            def forward(self, x):
                calls[0] += 1
                return super().forward(x * torch.rand((), generator=generator) * calls[0]).tanh()

        return Looped(lambda: Counts(*unit()[:3]))

    assert_same_with_less_memory(images(model), compile=compile)


class Queued(nn.Sequential):
    def __init__(self, first):
        super().__init__(*unit())
        self.queue, self.wait = torch.zeros(20_000), first

    def forward(self, x):
        self.wait -= 1
        if self.wait < 0:
            self.queue.add_(1)
        return super().forward(x * (1 + self.queue[0]))


def test_a_large_tensor_is_copied_if_the_first_call_changes_it_and_else_refused():
    assert_close(
        *(train(images(lambda: Looped(lambda: Queued(0))), recompute=r)[0] for r in (True, False))
    )
    with pytest.raises(Unsupported, match=r"Queued\.queue was changed in place"):
        train(images(lambda: Looped(lambda: Queued(1))), recompute=True)


class Scaled(nn.Linear):
    def __init__(self, state, advance):
        super().__init__(4, 4)
        self.state, self.advance = state, advance

    def forward(self, x):
        return (super().forward(x) * self.advance(self)).tanh()


def count_on_weight(block):
    block.weight.calls += 1
    return block.weight.calls


def count_in_other_module(block):
    return float(block.state[0].calls.add_(1))


def scaled_blocks(state, advance):
    def model():
        blocks = [Scaled(state(), advance) for _ in range(3)]
        for block in blocks:
            block.weight.calls = 0
        return nn.Sequential(*blocks)

    return Workload(model, lambda n: torch.randn(n, 4), lambda m, x: m(x).square().mean())


def counting_module():
    module = nn.Module()
    module.register_buffer("calls", torch.zeros(()))
    return [module]


@pytest.mark.parametrize(
    ("state", "advance"),
    [
        (lambda: torch.quasirandom.SobolEngine(4), lambda block: 1 + block.state.draw(1)),
        (lambda: None, count_on_weight),
        (counting_module, count_in_other_module),
    ],
    ids=["sobol", "attribute of a weight", "another module"],
)
def test_state_in_further_places_is_replayed(state, advance):
    workload, x = scaled_blocks(state, advance), torch.randn(8, 4)
    plain, replayed = (Trainer(workload, recompute=each) for each in (False, True))
    for trainer in (plain, replayed, plain, replayed):
        trainer.step(x)
    assert_close(dict(replayed.named_gradients()), dict(plain.named_gradients()))


def test_a_block_with_an_iterator_is_refused():
    workload = scaled_blocks(itertools.count, lambda block: next(block.state))
    with pytest.raises(Unsupported, match="holds the iterator"):
        Trainer(workload, recompute=True).step(torch.randn(8, 4))
