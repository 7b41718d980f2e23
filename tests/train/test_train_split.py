"""Pipelines, FSDP and meshes of both, on real processes: one launch of 2 ranks and one of 4."""

from functools import cache

import pytest
import split_cases
import split_ranks
import torch
from torch.testing import assert_close
from torchrun import run_on_ranks

MARKS = {2: (), 4: pytest.mark.slow}
RANKS = [pytest.param(n, marks=marks) for n, marks in MARKS.items()]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @cache
    def once(ranks):
        folder = tmp_path_factory.mktemp("ranks")
        return folder, *run_on_ranks(split_ranks.__file__, ranks, folder)

    return once


@pytest.mark.parametrize("ranks", RANKS)
def test_script_exits_cleanly(launch, ranks):
    _, status, errors, _ = launch(ranks)
    assert status == 0, errors


@pytest.mark.parametrize(
    ("ranks", "scenario"),
    [pytest.param(n, name, marks=MARKS[n]) for n in MARKS for name in split_ranks.scenarios(n)],
)
def test_scenario(launch, ranks, scenario):
    *_, outcomes = launch(ranks)
    assert len(outcomes) == ranks
    for own in outcomes:
        assert own[scenario] is None, own[scenario]


@pytest.mark.parametrize("ranks", RANKS)
def test_one_process_finishes_a_pipeline_s_shuffled_run(launch, ranks):
    folder, *_ = launch(ranks)
    saved = torch.load(folder / "epoch.pt", weights_only=True)
    resumed = split_cases.shuffled_epochs(1, start=saved)
    straight = split_cases.shuffled_epochs(2)
    assert resumed["steps"] == straight["steps"] == 6
    assert_close(resumed["weights"], straight["weights"])
    assert_close(resumed["optimizer"]["state"], straight["optimizer"]["state"])
