from dataclasses import replace
from functools import partial

import expert_models
import layout_models
import pytest
import torch
from against_plain_loop import USUAL, assert_equals_plain_loop, compare_with_plain_loop
from expert_models import ARCHITECTURES, Bank, RoutedLayer, RoutedModel, SkippingModel, plain
from rank_processes import on_ranks
from torch import nn

import steplab
from steplab.core.errors import Unsupported
from steplab.train.parallel import shards
from steplab.train.parallel.expert_parts.discovery import find_experts

EP = {"dp": 2, "ep": 2}
mixtral = partial(expert_models.of_transformers, "mixtral")
slow = partial(pytest.param, marks=pytest.mark.slow)


def batch_of_any_length(n):
    length = 8 * int(torch.randint(1, 3, ()))
    return {key: tensor[:, :length] for key, tensor in layout_models.batch(n).items()}


def loss_with_balancing(model, batch):
    output = model(batch["ids"], output_router_logits=True)
    total, count = layout_models.loss(lambda _: output, batch)
    return total + output.aux_loss * count, count


def loss_of_some_batches(model, batch):
    """A constant, after the model has run or without it."""
    kind = batch["ids"][0, 0] % 5
    result = layout_models.loss(model, batch) if kind else None
    return result if kind >= 2 else (torch.zeros(()), 0)


class ModelWithUnusedCall(RoutedModel):
    def forward(self, ids):
        x = self.layers[0](self.tokens(ids))
        sometimes, _never = self.layers[1](x), self.layers[2](x)
        return self.out(sometimes if ids[0, 0] % 2 else x)


class DroppingLayer(RoutedLayer):
    def choose(self, chosen):
        return chosen.masked_fill(chosen == 1, -1)


def frozen_but(part):
    model = RoutedModel()
    for name, weight in model.named_parameters():
        weight.requires_grad_(part in name)
    return model


CASES = {
    "empty rank": partial(plain, reachable=2),
    "uneven lengths": partial(plain, batch=batch_of_any_length),
    "skipped layers": partial(plain, SkippingModel),
    "constant losses": partial(plain, loss=loss_of_some_batches),
    "unused outputs": partial(plain, ModelWithUnusedCall),
    "dropped tokens": partial(plain, layer=DroppingLayer),
    "frozen experts": partial(plain, partial(frozen_but, "router")),
    "frozen inputs": partial(plain, partial(frozen_but, "bank")),
    "mixtral": mixtral,
}
SLOW_CASES = {
    "balancing loss": partial(mixtral, loss=loss_with_balancing),
    "eager kernel": partial(mixtral, _experts_implementation="eager"),
    "batched kernel": partial(mixtral, _experts_implementation="batched_mm"),
}


def compare_each(cases, keys):
    for name, make_workload in cases.items():
        try:
            compare_with_plain_loop(make_workload, 1e-3, USUAL | keys)
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise


@pytest.mark.parametrize("cases", [CASES, slow(SLOW_CASES)], ids=["routing", "mixtral"])
def test_three_steps_equal_a_plain_loop(cases):
    on_ranks(2, compare_each, cases, EP)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures(model_type):
    report = assert_equals_plain_loop(partial(expert_models.of_transformers, model_type), **EP)
    assert not any("replicated" in note for note in report.notes)


def test_recomputation():
    names = ("empty rank", "unused outputs", "frozen inputs")
    on_ranks(2, compare_each, {name: CASES[name] for name in names}, EP | {"recompute": True})


@pytest.mark.parametrize(
    "keys",
    [
        slow({"dp": 4}),
        slow({"dp": 4, "ep": 4}),
        slow({"pp": 2}),
        slow({"pp": 2, "recompute": True}),
        slow({"compile": "aot_eager"}),
        slow({"compile": "aot_eager", "recompute": True}),
    ],
    ids=str,
)
def test_with_other_keys(keys):
    assert_equals_plain_loop(mixtral, **EP | keys)


@pytest.mark.slow
def test_a_pipeline_records_new_shapes_on_some_replicas_only():
    assert_equals_plain_loop(partial(mixtral, batch=batch_of_any_length), pp=2, accum=3, **EP)


def losses_with_and_without_ep(keys):
    found = []
    for ep in (1, 2):
        trainer = steplab.Trainer(mixtral(), device="cpu", batch=2, dp=2, ep=ep, **keys)
        found.append([trainer.step(layout_models.batch(2)).item() for _ in range(3)])
    return found


@pytest.mark.parametrize(
    "keys", [{"mode": "infer"}, {"precision": "amp-bf16"}, slow({"precision": "bf16"})], ids=str
)
def test_losses_are_those_of_plain_replicas(keys):
    expected, found = on_ranks(2, losses_with_and_without_ep, keys)[0]
    assert found == pytest.approx(expected, rel=5e-3 if "precision" in keys else 1e-6)


def shares_of_the_experts():
    workload = replace(mixtral(), optimizer=torch.optim.AdamW)
    trainer = steplab.Trainer(workload, device="cpu", batch=2, **EP)
    trainer.step(layout_models.batch(2))
    weights = [weight for name, weight in trainer.named_parameters() if ".experts." in name]
    moments = [trainer.optimizer.state[weight]["exp_avg_sq"] for weight in weights]
    with torch.no_grad():
        stored = [shards.local_part(each).untyped_storage().nbytes() for each in weights + moments]
        grads = sum(shards.local_part(weight.grad).nbytes for weight in weights)
    whole = sum(4 * weight.numel() for weight in weights)
    return sum(stored) / (2 * whole), grads / whole


def test_a_rank_holds_its_share_of_the_experts():
    assert on_ranks(2, shares_of_the_experts) == [(0.5, 0.5)] * 2


def loss_with_penalty(model, batch):
    total, count = layout_models.loss(model, batch)
    return total + model.layers[0].bank.a.square().sum(), count


def refusal(make_workload, keys, more_on_second):
    workload = make_workload()
    trainer = steplab.Trainer(workload, device="cpu", batch=2, **EP | keys)
    with pytest.raises(Unsupported) as raised:
        for _ in range(4):
            count = 2 + more_on_second * trainer.replica
            trainer.step(micro_batches=[workload.batch(2) for _ in range(count)])
    return str(raised.value)


@pytest.mark.parametrize(
    ("make_workload", "keys", "more_on_second", "cause"),
    [
        (CASES["skipped layers"], {"recompute": True}, 0, "only some replicas call layers"),
        (plain, {}, 1, "same number of micro-batches"),
        (partial(plain, loss=loss_with_penalty), {}, 0, "outside their module"),
    ],
)
def test_every_rank_refuses_and_none_hangs(make_workload, keys, more_on_second, cause):
    assert all(cause in text for text in on_ranks(2, refusal, make_workload, keys, more_on_second))


class NormalisingBank(Bank):
    def forward(self, x, chosen, gates):
        return super().forward(x, chosen, gates / gates.sum(-1, keepdim=True))


class LimitedBank(Bank):
    def forward(self, x, chosen, gates):
        places = nn.functional.one_hot(chosen, self.n).sum(1).cumsum(0).gather(1, chosen)
        return super().forward(x, chosen, gates * (places <= 0.6 * len(x)))


class CountingBank(Bank):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(4))

    def forward(self, x, chosen, gates):
        self.load += chosen.flatten().bincount(minlength=self.n)
        return super().forward(x, chosen, gates)


class OpaqueExperts(Bank):
    def forward(self, x, chosen, gates, scale):
        return super().forward(x, chosen, gates) * scale


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (layout_models.PlainDecoder, "finds no experts in PlainDecoder"),
        (partial(RoutedModel, partial(Bank, 3)), "does not divide the 3 experts of layers.0.bank"),
        (partial(RoutedModel, NormalisingBank), "result changes"),
        (partial(RoutedModel, LimitedBank), "result changes"),
        (partial(RoutedModel, CountingBank), "updates its buffer load"),
        (partial(RoutedModel, OpaqueExperts), "none of the arguments"),
        (lambda: nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(2, 2)])}), "of its own"),
    ],
)
def test_what_does_not_fit_is_refused(model, cause):
    with pytest.raises(Unsupported, match=cause):
        find_experts(model(), 2)


def test_a_shared_weight_as_long_as_the_stack_stays_whole():
    found, _ = find_experts(RoutedModel(partial(Bank, 16)), 2)
    assert found[0].stack.weights == ("a", "b")


def test_the_trial_needs_no_values_and_changes_nothing():
    with torch.device("meta"):
        model = mixtral(hidden_size=512, intermediate_size=1024, num_local_experts=64).model()
    state = torch.get_rng_state()
    found, notes = find_experts(model, 8)
    assert [each.name for each in found] == [f"model.layers.{n}.mlp.experts" for n in (0, 1)]
    assert not notes and torch.equal(state, torch.get_rng_state())
    for each in found:
        assert each.module.training and each.module.num_experts == 64
        assert each.module.down_proj.is_meta
