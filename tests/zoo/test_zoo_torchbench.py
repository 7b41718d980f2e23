"""`torchbench:NAME`, on a small checkout of our own."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchbench_checkout import MODELS, write_checkout

import steplab
from steplab.core.errors import InputError, Unsupported
from steplab.core.setup import Setup
from steplab.train.model import build_model, seed_everything
from steplab.zoo.catalogue import checkout
from steplab.zoo.load import load
from steplab.zoo.torchbench.outputs import loss_of


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = write_checkout(tmp_path / "my checkout")
    monkeypatch.setenv("TORCHBENCH_DIR", str(root))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield root
    for name in [name for name in sys.modules if name.startswith("torchbenchmark")]:
        del sys.modules[name]


def by_name(results):
    return {result["workload"].removeprefix("torchbench:"): result for result in results}


def test_a_suite_is_checked_and_each_refusal_has_its_reason(cli, root):
    policy = cli.write("torchbench.yaml", "skip:\n  all:\n    - time_first\n")
    flags = ["--exclude", "same_*,all_ones,pretrained", "--policy", policy]
    results = by_name(cli.results("check", "--suite", "torchbench", *flags, status=1))
    assert {name: result["status"] for name, result in results.items()} == {
        **dict.fromkeys(["mine", "alexnet"], "ok"),
        **dict.fromkeys(["time_first", "needs_package", "needs_data"], "skipped"),
        **dict.fromkeys(["ignores_batch", "needs_gpu"], "unsupported"),
        "broken": "error",
    }
    assert [results[name]["setup"]["batch"] for name in ("mine", "alexnet")] == [4, 6]
    for name, cause in [("needs_package", "not_installed_anywhere"), ("needs_data", "images.bin")]:
        assert cause in results[name]["reason"]
        assert results[name]["reason"].endswith(f"cd '{root}' && python install.py {name}")
    assert "try --batch 5" in results["ignores_batch"]["reason"]
    assert "it needs CUDA" in results["needs_gpu"]["reason"]


def test_only_a_named_checkout_changes_the_suite(cli, root):
    def names(suite, *flags, **keys):
        found = cli.json("models", "--suite", suite, *flags, **keys)["models"]
        return {model["name"] for model in found}

    assert names("torchbench") == {f"torchbench:{name}" for name in MODELS}
    assert "torchbench:trial" in names("timm", "--models", cli.write("list.txt", "trial,2"))
    cli.folder = root
    zoo = names("torchbench", env={"TORCHBENCH_DIR": ""})
    assert "resnet18" in zoo
    assert zoo == names("torchbench-zoo")


def test_the_checkout_is_found_by_the_working_folder_or_the_path(root, monkeypatch):
    monkeypatch.setenv("TORCHBENCH_DIR", str(root.parent))
    with pytest.raises(InputError, match="has no folder torchbenchmark/models"):
        checkout.find()
    monkeypatch.delenv("TORCHBENCH_DIR")
    with pytest.raises(InputError, match="set TORCHBENCH_DIR"):
        load("torchbench:mine")
    with monkeypatch.context() as inside:
        inside.chdir(root / "torchbenchmark" / "models")
        assert checkout.find().root == root
    monkeypatch.syspath_prepend(root)
    assert load("torchbench:trial").default_batch == 6
    with pytest.raises(InputError, match="did you mean 'trial'"):
        load("torchbench:trail")


def test_weights_and_batches_follow_our_seed_and_the_process_is_unchanged(root):
    workload, manual_seed = load("torchbench:mine"), torch.manual_seed
    first, again, other = (build_model(workload, seed)[0].weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.equal(workload.batch(3)[0], workload.batch(3)[0])
    assert torch.manual_seed is manual_seed and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("name", ["mine", "same_floats", "same_ids", "time_first"])
def test_micro_batches_differ_and_follow_the_seed(root, name):
    workload = load(f"torchbench:{name}", setup=Setup(accum=2))

    def two():
        seed_everything(0)
        batches = [workload.batch(2), workload.batch(2)]
        return [each["input"] if isinstance(each, dict) else each[0] for each in batches]

    first, again = two(), two()
    assert not torch.equal(*first)
    assert all(map(torch.equal, first, again))


def test_batches_that_cannot_be_made_are_refused(root):
    with pytest.raises(Unsupported, match="takes only a batch of 6, not 2"):
        load("torchbench:alexnet").batch(2)
    with pytest.raises(Unsupported, match="always gives the same inputs"):
        load("torchbench:all_ones", setup=Setup(dp=2)).batch(2)
    assert load("torchbench:all_ones").batch(2)[0].shape == (2, 4)


def test_a_mode_that_only_watches_is_not_taken_for_a_prediction(root):
    with FlopCounterMode(display=False), pytest.raises(Unsupported, match="it needs CUDA"):
        load("torchbench:needs_gpu").model()


def test_the_trainer_steps_the_models_own_optimizer(root):
    trainer = steplab.Trainer("torchbench:mine", batch=2, device="cpu")
    workload = trainer.workload
    before, batch = build_model(workload, trainer.setup.seed), workload.batch(2)
    workload.loss(before, batch).backward()
    trainer.step(batch)
    for name, rate in [("0.weight", 0.5), ("2.weight", 0.1)]:
        weight = before.get_parameter(name)
        assert weight.grad.abs().max() > 1e-4  # although the output is a softmax's
        torch.testing.assert_close(trainer.state_dict()[name], weight - rate * weight.grad)


def test_inference_has_its_own_batch_and_weights_are_not_downloaded(root, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    workload = load("torchbench:pretrained", setup=Setup(mode="infer"))
    assert workload.default_batch == 3
    assert not workload.model().training


def test_a_models_own_loss_comes_first():
    x = torch.arange(6.0).view(2, 3)
    assert loss_of(lambda x: {"logits": x, "loss": x.sum()}, (x,), "squared", True) == 15
    assert loss_of(lambda x: (x, [2 * x, x.long()], None), {"x": x}, "mean", True) == 3.75


def test_generated_tokens_can_only_be_inferred(root):
    def generate(x):
        return x.argmax(-1)

    trained, inferred = (load("torchbench:mine", setup=Setup(mode=m)) for m in ("train", "infer"))
    assert inferred.loss(generate, inferred.batch(2)).isfinite()
    with pytest.raises(Unsupported, match="--mode infer"):
        trained.loss(generate, trained.batch(2))


@pytest.mark.slow
@pytest.mark.usefixtures("calibrated")
@pytest.mark.parametrize(
    "command",
    [
        "check --pp 2 --accum 2",
        "check --dp 2 --shard fsdp",
        "bench --steps 3",
        "profile",
        "nightly --budget 1",
        "memory --hardware h100-sxm",
        "predict --hardware h100-sxm --dp 2 --mode train,infer",
    ],
)
def test_every_command_takes_it(cli, root, command):
    names = ["torchbench:mine", "torchbench:alexnet", "torchbench:needs_data"]
    results = by_name(cli.results(*command.split(), *names))
    assert [result["status"] for result in results.values()] == ["ok", "ok", "skipped"]


@pytest.mark.slow
def test_the_gate_fails_a_change_that_breaks_an_import(cli, root):
    author = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
    for words in (["init", "-q"], ["add", "-A"], [*author, "commit", "-qm", "first"]):
        subprocess.run(["git", *words], cwd=root, check=True)
    model = root / "torchbenchmark" / "models" / "alexnet" / "__init__.py"
    model.write_text(f"import not_installed_anywhere\n{model.read_text()}")
    cli.folder = root
    flags = ["--base", "HEAD", "--skip", "time"]
    results = cli.results("gate", "torchbench:mine", "torchbench:alexnet", *flags, status=1)
    assert [result["status"] for result in results] == ["ok", "unsupported"]
