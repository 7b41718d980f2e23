"""`check` of a script: the comparison with itself run plainly."""

from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"
SCRIPT = SCRIPTS / "reference_faults.py"


@pytest.fixture
def check(cli, preloaded):
    def run(habits, *flags, program=("python", SCRIPT), status=1):
        words = ["--arg", f"has={','.join(habits)}", *flags, "--", *map(str, program), "{has}"]
        return cli.results("check", *words, env=preloaded, status=status)

    return run


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def test_an_unseeded_script_passes_and_a_wrong_backward_pass_does_not(check):
    healthy, wrong = check(["dropout+batch_norm+workers+custom", "wrong_backward"])
    assert (healthy["status"], healthy["findings"]) == ("ok", [])
    assert (healthy["reference"], healthy["dropout"]) == ("fp64", "matched")
    assert 0 < healthy["error"] < 1e-5 and healthy["resolution"] < 1e-3
    assert (healthy["setup"]["batch"], healthy["setup"]["clip_norm"]) == (32, 0.1)
    assert (wrong["status"], kinds(wrong)) == ("wrong", ["wrong-backward"])
    assert "Swish" in wrong["reason"] and "wrong_backward" in wrong["reproduce"]


@pytest.mark.slow
def test_faults_of_a_compiler_are_found_and_located(check):
    faults = ["scaled_gradient", "dropped_gradient", "wrong_forward", "bf16+loses_autocast"]
    habits = [*(f"compiled+{each}" for each in faults), "stops_updating", "compiled+dropout"]
    scaled, dropped, forward, exact, stopped, healthy = check(habits)
    assert {each["status"] for each in (scaled, dropped, forward, exact, stopped)} == {"wrong"}
    assert "1.05 times" in scaled["reason"] and scaled["origin"] == "up"  # though it clips
    assert (dropped["worst"][0]["what"], dropped["origin"]) == ("missing", "up")
    assert forward["origin"] == "down"
    assert kinds(exact) == ["autocast-lost"]
    assert stopped["worst"][0]["kind"] == "update"
    assert (healthy["status"], healthy["dropout"]) == ("ok", "matched")


@pytest.mark.slow
def test_sixteen_bits(check):
    biased, bf16, fp16 = check(["bf16+autocast_bias", "bf16+fused", "fp16+fused"])
    assert (kinds(biased), biased["origin"]) == (["precision-bias"], "gate")
    assert (bf16["status"], fp16["status"]) == ("ok", "ok")
    assert fp16["resolution"] < bf16["resolution"] < 0.2


@pytest.mark.slow
def test_what_cannot_be_compared_is_said(check):
    narrow, never_wide, unrepeatable = check(["only_fp32", "bf16+never_wide", "unrepeatable"])
    assert (narrow["status"], narrow["reference"]) == ("ok", "fp32")
    assert any("no fp64 version" in note for note in narrow["notes"])
    assert never_wide["status"] == "inconclusive" and "needs bf16" in never_wide["reason"]
    assert unrepeatable["status"] == "inconclusive"
    assert "different batches" in unrepeatable["reason"]


@pytest.mark.slow
def test_controls(check):
    (allowed,) = check(["wrong_backward"], "--allow", "wrong-backward", "--steps", "3", status=0)
    assert allowed["status"] == "ok"
    (narrow,) = check(["bf16"], "--reference", "fp32", "--steps", "1", status=0)
    assert (narrow["status"], narrow["reference"]) == ("ok", "fp32") and narrow["error"] > 1e-4
    (insisted,) = check(["only_fp32"], "--reference", "fp64")
    assert insisted["status"] == "unsupported" and "--reference fp32" in insisted["reason"]
    for flags in (["--rule", "pytorch"], ["--second-shape"]):
        (refused,) = check(["plain"], *flags)
        assert refused["status"] == "unsupported" and flags[0] in refused["reason"]


@pytest.mark.slow
def test_layouts_are_compared_in_fp64(check):
    layouts = ["ddp+dropout+batch_norm", "fsdp+dropout+custom", "tp", "fsdp+mixed"]
    results = check(layouts, program=("torchrun", "--nproc-per-node", 2, SCRIPT), status=0)
    assert [(each["status"], each["reference"]) for each in results] == [("ok", "fp64")] * 4
    assert all(each["error"] > 0 for each in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["transformers_trainer", "lightning_module", "accelerate_loop", "by_hand_loop", "gan_loop"],
)
def test_frameworks_pass_with_a_fine_resolution(cli, preloaded, name):
    (result,) = cli.results("check", "--", "python", str(SCRIPTS / f"{name}.py"), env=preloaded)
    assert (result["status"], result["reference"]) == ("ok", "fp64")
    assert result["error"] > 0 and result["resolution"] < 0.05


FAILS_IN_FP64 = """
import errno, os, sys, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    optimizer.zero_grad()
    loss = model(torch.ones(2, 2) * step).square().mean()
    if loss.dtype == torch.float64:
        code = getattr(errno, sys.argv[1])
        raise OSError(code, os.strerror(code))
    loss.backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_failure_of_the_machine_is_no_reason_for_an_fp32_reference(cli, preloaded):
    command = "check", "--", "python", cli.write("train.py", FAILS_IN_FP64)
    (own,) = cli.results(*command, "EINVAL", env=preloaded)
    assert any("the reference is fp32" in note for note in own["notes"])
    (full_disk,) = cli.results(*command, "ENOSPC", status=1, env=preloaded)
    assert full_disk["status"] == "error"
    assert "No space left" in full_disk["reason"]
