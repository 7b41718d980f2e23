"""`max`, and the explanation of a case that does not fit, through the command line."""

from pathlib import Path

import pytest

import steplab

WIDE = "@sized.py:wide"
LOOP = Path(__file__).parents[1] / "scripts" / "sized_loop.py"
QUICK = ("--device", "cpu", "--threads", 1, "--steps", 3, "--warmup", 2)
LIMIT, SCRIPT_LIMIT = ("--memory-limit", "600MB"), ("--memory-limit", "900MB")
SWEEP = """
[[matrix]]
workload = "@sized.py:wide"
batch = ["max", 4096]
arg.pool = "max"
[[matrix]]
workload = "@sized.py:wide"
batch = "max"
global_batch = 6000
dp = 2
[[matrix]]
workload = "@sized.py:wide"
batch = "max"
arg.fixed = true
[[matrix]]
workload = "@sized.py:wide"
batch = "max"
arg.width = 4000000
"""
ON_GPU = ("--hardware", "t4", "--memory-limit", "1GB")


@pytest.fixture(scope="module")
def predicted(module_cli):
    sweep = module_cli.write("sweep.toml", SWEEP)
    return module_cli.results("predict", "--sweep", sweep, *ON_GPU, status=1)


def test_a_predicted_max_fits_and_one_more_does_not(predicted):
    result, largest = predicted[0], predicted[0]["largest"]
    assert result["fits"] and result["arg"] == {"pool": "max"}
    assert result["setup"]["batch"] == result["setup"]["global_batch"] == largest["value"]
    assert 550 < largest["value"] == largest["predicted"] < 640  # a sample takes 1.58 MB
    statuses = {each["size"]: each["status"] for each in largest["predictions"]}
    assert statuses[largest["value"] + 1] == "oom"
    assert not largest["confirmed"] and not largest["trials"]


def test_a_prediction_that_does_not_fit_names_one_that_does(predicted):
    result, why = predicted[1], predicted[1]["oom_explanation"]
    assert (result["status"], result["fits"]) == ("ok", False)
    assert sum(why["memory_parts_mb"].values()) == pytest.approx(result["peak_memory_mb"])
    assert why["nearest"]["setup"] == {"batch": 512, "accum": 8}
    assert not why["nearest"]["confirmed"] and "--batch 512 --accum 8 (pre" in result["notes"][0]


def test_max_keeps_a_global_batch(predicted):
    setup = predicted[2]["setup"]
    assert setup["batch"] in (500, 600) and setup["batch"] * setup["accum"] * 2 == 6000


def test_when_there_is_no_largest(predicted):
    flat, huge = predicted[3:]
    assert flat["status"] == "unsupported" and "does not grow" in flat["reason"]
    assert (huge["status"], huge["setup"]["batch"], huge["largest"]["value"]) == ("oom", 1, None)
    assert "the smallest there is" in huge["reason"]
    assert huge["oom_explanation"]["nearest"]["setup"]["shard"] == "fsdp"  # only more devices help


def test_bench_confirms_max_and_explains_an_oom(cli):
    found, over = cli.results("bench", WIDE, "--batch", "max,512", *LIMIT, *QUICK, status=1)
    largest, nearest = found["largest"], over["oom_explanation"]["nearest"]
    assert largest["confirmed"] and found["setup"]["batch"] == largest["value"]
    # A process's size varies between runs. test_size_search.py checks how near the search comes.
    assert largest["value"] == max(t["size"] for t in largest["trials"] if t["status"] == "ok")
    assert found["peak_memory_mb"] <= 600 and 8 < largest["value"] < 512
    assert over["status"] == "oom" and "over the limit of 600 MB. The step's" in over["reason"]
    assert nearest["confirmed"] and nearest["setup"]["batch"] * nearest["setup"]["accum"] == 512


@pytest.mark.slow
def test_check_advises_only_what_was_not_tried(cli):
    (result,) = cli.results("check", WIDE, "--batch", 512, "--steps", 1, *LIMIT, status=1)
    assert result["status"] == "oom"
    assert "try --reference fp32, a smaller --batch, or fewer layers" in result["reason"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("check", WIDE), "only bench, predict and memory"),
        (("plan", WIDE, "--devices", 2, "--global-batch", 8), "only bench, predict and memory"),
        (("bench", WIDE, "--accum", 2, "--global-batch", 8), "give only one"),
        (("bench", WIDE, "--against", "batch=max"), "give max to the case"),
        (("bench", "--", "python", LOOP), "--arg bs=max"),
    ],
)
def test_where_max_is_refused(cli, words, message):
    assert message in cli.refusal(words[0], "--batch", "max", *words[1:])


@pytest.mark.slow
def test_a_dry_run_leaves_max_open():
    most, eight = steplab.bench("resnet18", batch=["max", 8], dry_run=True)
    assert (most.status, most.setup.batch, most.largest.key) == ("planned", None, "batch")
    assert (eight.setup.batch, eight.largest) == (8, None)


@pytest.mark.slow
def test_memory_at_max_and_resuming(cli):
    words = ("memory", WIDE, "--batch", "max", "--device", "cpu", "--no-advice")
    first = cli.json(*words, *LIMIT)
    (result,) = first["results"]
    assert result["largest"]["confirmed"] and result["source"] == "measured"
    assert cli.json("memory", "--resume") == first
    (lower,) = cli.results(*words, "--memory-limit", "540MB", "--resume")
    assert lower["setup"]["batch"] < result["setup"]["batch"]


@pytest.mark.slow
def test_a_script_takes_max_as_a_word_or_as_a_number(cli):
    command = ("--", "python", LOOP, "--pool", "{p}", "--batch", "{bs}")
    word, number = cli.results(
        "bench", "--arg=p=max", "--arg=bs=2,max", *SCRIPT_LIMIT, *QUICK, *command
    )
    assert (word["arg"], word["largest"]) == ({"p": "max", "bs": 2}, None)
    assert number["arg"] == {"p": "max", "bs": number["setup"]["batch"]}
    assert number["largest"]["confirmed"] and 810 < number["peak_memory_mb"] <= 900


@pytest.mark.slow
def test_an_argument_that_takes_no_memory(cli):
    command = ("--", "python", LOOP, "--seed", "{n}")
    (result,) = cli.results("predict", "--arg", "n=max", *ON_GPU, *command, status=1)
    assert result["status"] == "unsupported" and "does not grow from n=8" in result["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--only-cpu",)], ids=["predicted", "measured"])
def test_a_script_that_runs_out_of_memory(cli, flags):
    command = ("--", "python", LOOP, "--batch", "{bs}", *flags)
    (result,) = cli.results("bench", "--arg", "bs=600", *SCRIPT_LIMIT, *QUICK, *command, status=1)
    why = result["oom_explanation"]
    assert why["nearest"]["confirmed"] and why["nearest"]["arg"]["bs"] < 600
    assert why["parts_are_of_nearest"] == bool(flags) and why["memory_parts_mb"]["activations"] > 5


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "profile", "memory"])
def test_other_commands_explain_an_oom(cli, command):
    (result,) = cli.results(command, WIDE, "--batch", 512, "--device", "cpu", *LIMIT, status=1)
    assert result["status"] == "oom" and result["oom_explanation"]["nearest"]["confirmed"]
