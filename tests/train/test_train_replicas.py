"""dp=2 on real processes: one launch runs every scenario of two_replicas.py."""

import json
import subprocess
import sys

import pytest
import two_replicas


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, two_replicas.__file__, str(folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            _, errors = process.communicate(timeout=240)
        finally:
            process.terminate()  # which, unlike a kill, torchrun passes on to its ranks
    return process.returncode, errors, [json.loads(file.read_text()) for file in folder.iterdir()]


def test_script_exits_cleanly(launch):
    status, errors, _ = launch
    assert status == 0, errors


@pytest.mark.parametrize("allreduce", ["buckets", "single"])
@pytest.mark.parametrize("scenario", [function.__name__ for function in two_replicas.SCENARIOS])
def test_scenario(launch, scenario, allreduce):
    _, _, (first, second) = launch
    failure = first[f"{scenario} {allreduce}"] or second[f"{scenario} {allreduce}"]
    assert failure is None, failure
