"""dp=2 on real processes: one launch runs every scenario of two_replicas.py."""

import pytest
import two_replicas
from torchrun import run_on_ranks


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return run_on_ranks(two_replicas.__file__, 2, tmp_path_factory.mktemp("ranks"))


def test_script_exits_cleanly(launch):
    status, errors, _ = launch
    assert status == 0, errors


@pytest.mark.parametrize("allreduce", ["buckets", "single"])
@pytest.mark.parametrize("scenario", [function.__name__ for function in two_replicas.SCENARIOS])
def test_scenario(launch, scenario, allreduce):
    _, _, (first, second) = launch
    failure = first[f"{scenario} {allreduce}"] or second[f"{scenario} {allreduce}"]
    assert failure is None, failure
