"""What the optimizer holds: frozen weights, masters, and tensors that it was not given."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close
from train_cases import batches, by_hand, classifier, sgd

from steplab import InputError, Trainer, Unsupported

DATA = batches(classifier(), 8, steps=4)


def frozen_stem():
    model = classifier().model()
    model[0].requires_grad_(False)
    return model


def trained(trainer, data):
    for batch in data:
        trainer.step(batch)
    return trainer.state_dict()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_new_group_takes_a_frozen_weight_out_of_its_old_one(precision):
    def only_trained(params):
        return sgd([p for p in params if p.requires_grad])

    states = []
    for optimizer in (sgd, only_trained):
        trainer = Trainer(classifier(model=frozen_stem, optimizer=optimizer), precision=precision)
        before = trained(trainer, DATA[:1])
        stem = trainer.model[0].requires_grad_(True)
        trainer.optimizer.add_param_group({"params": stem.parameters(), "lr": 0.5})
        states.append(trained(trainer, DATA[1:]))
        assert not torch.equal(states[-1]["0.weight"], before["0.weight"])
    assert_close(*states, rtol=0, atol=0)


def test_a_frozen_weight_gets_a_master_once_it_trains_and_resumes_with_it():
    workload = classifier(model=frozen_stem, optimizer=torch.optim.Adagrad)
    trainer, resumed = (Trainer(workload, precision="fp16") for _ in range(2))
    trained(trainer, DATA[:1])
    assert set(trainer.checkpoint()["masters"]) == {"2.weight", "2.bias"}
    trainer.model.requires_grad_(True)
    trained(trainer, DATA[1:2])
    saved = trainer.checkpoint()
    assert saved["optimizer"]["state"]["0.weight"]["sum"].dtype == torch.float32
    resumed.load_checkpoint(saved)
    resumed.model.requires_grad_(True)
    trained(trainer, DATA[2:]), trained(resumed, DATA[2:])
    assert_close(resumed.checkpoint()["masters"], trainer.checkpoint()["masters"], rtol=0, atol=0)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_checkpoint_whose_optimizer_lacks_the_frozen_weights_resumes(grouped):
    """As earlier releases wrote them."""

    def workload(chosen):
        def optimizer(params):
            params = list(filter(chosen, params))
            return sgd([{"params": [p], "lr": 0.1 / p.ndim} for p in params] if grouped else params)

        return classifier(
            model=frozen_stem,
            optimizer=optimizer,
            lr_schedule=lambda optimizer: LambdaLR(optimizer, lambda step: 0.5**step),
        )

    old, new = Trainer(workload(lambda p: p.requires_grad)), Trainer(workload(lambda p: True))
    trained(old, DATA[:2])
    new.load_checkpoint(old.checkpoint())
    assert_close(trained(new, DATA[2:]), trained(old, DATA[2:]), rtol=0, atol=0)


def test_an_optimizer_that_rejects_a_frozen_weight_gets_the_others():
    def model():
        built = classifier().model()
        built[0].bias.requires_grad_(False), built[2].bias.requires_grad_(False)
        return built

    trainer = Trainer(classifier(model=model, optimizer=torch.optim.Muon))
    assert len(trainer.optimizer.param_groups[0]["params"]) == 2


def test_a_weight_and_its_master_in_one_optimizer_are_refused():
    trainer = Trainer(classifier(), precision="fp16")
    trainer.optimizer.add_param_group({"params": [trainer.model[0].weight]})
    with pytest.raises(InputError, match=r"holds 0\.weight twice"):
        trainer.step(DATA[0])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_optimizer_of_another_model_is_refused(precision):
    workload = classifier(optimizer=lambda _: sgd(classifier().model().parameters()))
    with pytest.raises((InputError, Unsupported), match="holds none of"):
        Trainer(workload, precision=precision).step(DATA[0])


class OwnCopies(torch.optim.SGD):
    def __init__(self, params):
        self.pairs = [(p, copy.deepcopy(p)) for p in params]
        super().__init__([own for _, own in self.pairs], lr=0.1, momentum=0.9)

    @torch.no_grad()
    def step(self):
        for given, own in self.pairs:
            own.grad = given.grad.clone()
        super().step()
        for given, own in self.pairs:
            given.copy_(own)


def test_an_optimizer_may_step_copies_of_its_own():
    state = trained(Trainer(classifier(optimizer=OwnCopies)), DATA)
    assert_close(state, by_hand(classifier(), DATA)[0].state_dict())


@pytest.mark.parametrize("precision", ["fp32", "amp-fp16"])
def test_a_tensor_outside_the_model_is_cleared_and_unscaled(precision):
    def with_temperature():
        temperature = nn.Parameter(torch.ones(()))
        return temperature, classifier(
            loss=lambda model, batch: (model(batch["x"]).float() * temperature).square().mean(),
            optimizer=lambda params: sgd([*params, temperature]),
        )

    (expected, plain), (actual, workload) = with_temperature(), with_temperature()
    by_hand(plain, DATA, clip_norm=0.1)
    trained(Trainer(workload, precision=precision, clip_norm=0.1), DATA)
    assert_close(actual, expected, rtol=1e-3, atol=0)


def test_a_model_built_without_storage_keeps_attributes_classes_and_hooks():
    class Marked(nn.Parameter):
        pass

    def model():
        layer = nn.Linear(6, 3)
        layer.weight = Marked(layer.weight.detach())
        layer.weight.rate = 2
        layer.bias.register_hook(torch.zeros_like)
        return layer

    trainer = Trainer(classifier(model=model, init=lambda layer: layer.reset_parameters()))
    trainer.step(DATA[0])
    assert (type(trainer.model.weight), trainer.model.weight.rate) == (Marked, 2)
    assert trainer.model.weight.grad.any() and not trainer.model.bias.grad.any()


def test_a_hook_that_clamps_hides_no_overflow():
    trainer = Trainer(classifier(loss=lambda m, b: m(b["x"]).sum() * 1e4), precision="fp16")
    for parameter in trainer.parameters():
        parameter.register_hook(lambda grad: grad.nan_to_num().clamp(-1e-3, 1e-3))
    trainer.step(DATA[0])
    assert trainer.skipped_steps == 1


@pytest.mark.parametrize("after", [0, 2])
def test_fp16_masters_follow_a_write_through_data(after):
    trainer = Trainer(classifier(), precision="fp16")
    for batch in DATA[:after]:
        trainer.step(batch)
    weight = trainer.model[0].weight
    weight.data.fill_(2.0)
    for _ in range(20):  # the first may overflow, and be skipped
        trainer.step(DATA[0])
        assert weight.median().item() == pytest.approx(2.0, abs=0.5)
