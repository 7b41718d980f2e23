import itertools

import pytest


def turns(cli):
    lines = (cli.folder / "calls.txt").read_text().splitlines()
    return [(*line.split(), len(list(group))) for line, group in itertools.groupby(lines)]


def test_a_case_and_its_baseline(cli):
    sweep = """
    steps = 8
    warmup = 1
    oversubscribe = true
    [[matrix]]
    workload = "@toys.py:sleeper"
    arg.ms = 10
    against = "arg.ms=100"
    [[matrix]]
    workload = "@toys.py:counted"
    arg.label = "case"
    against = {arg.label = "base"}
    [[matrix]]
    workload = "@toys.py:plain"
    dp = 2
    global_batch = 12
    against = "dp=1"
    [[matrix]]
    workload = "@toys.py:faulty"
    against = "arg.fault=segfault"
    [[matrix]]
    workload = "@toys.py:exclusive"
    against = "batch=2"
    """
    faster, counted, ranks, broken, exclusive = cli.results(
        "bench", "--sweep", cli.write("s.toml", sweep), status=1
    )
    assert faster["speedup_ci"][0] <= faster["speedup"] <= faster["speedup_ci"][1]
    assert faster["speedup"] > 2 and faster["baseline"]["step_ms"] >= 100
    assert counted["alternation"] == "steps"
    assert len(turns(cli)) >= 10 and max(length for *_, length in turns(cli)) <= 2
    assert (ranks["setup"]["accum"], ranks["baseline"]["setup"]["accum"]) == (2, 4)
    assert broken["status"] == "error" and broken["reason"].startswith("the baseline: ")
    assert exclusive["alternation"] == "blocks"


@pytest.mark.slow
def test_sides_that_do_not_fit_together_alternate_in_blocks(cli):
    flags = ["@toys.py:counted", "--arg", "label=same", "--against", "precision=fp32", "--steps", 8]
    (together,) = cli.results("bench", *flags)
    (cli.folder / "calls.txt").unlink()
    limit = f"{1.5 * together['peak_memory_mb']:.0f}MB"
    (apart,) = cli.results("bench", *flags, "--memory-limit", limit)
    assert (together["alternation"], apart["alternation"]) == ("steps", "blocks")
    assert len(apart["step_samples_ms"]) == len(apart["baseline"]["step_samples_ms"]) == 8
    pids = [pid for _, pid, _ in turns(cli)]
    assert len(pids) == len(set(pids)) >= 8  # every block had a new process
    assert any("blocks" in note for note in apart["notes"])
