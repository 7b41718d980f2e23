"""The analyses on public traces."""

import json

import msgspec
from analysis_files import analysed_files, kinds
from pytest import approx

from steplab.trace.analysis import diff, digest
from steplab.trace.result import UNLINKED

FIGURES = ("span_us", "idle_us", "compute_us", "non_compute_us", "comm_us", "overlap_us")


def test_every_expected_figure(shared):
    folder = shared / "data/traces"
    files = json.loads((folder / "expected.json").read_text())
    files = {name: expected for name, expected in files.items() if expected.get("gpu_events")}
    assert len(files) > 20
    for name, expected in files.items():
        [rank] = analysed_files(folder / name).ranks
        assert rank.device_events == expected["gpu_events"], name
        for figure in FIGURES:
            assert getattr(rank, figure) == approx(expected[figure], abs=0.1), (name, figure)
        top = {kernel.name: kernel.total_us for kernel in rank.top_kernels}
        assert top == approx(dict(expected["top5"]), abs=0.1), name
        assert list(top) == [kernel for kernel, _ in expected["top5"]], name
        busy = rank.selected.wall_us - rank.selected.idle_us
        assert sum(row.wall_us for row in rank.operators) == approx(busy), name
        assert not any(row.name == UNLINKED and row.wall_us > busy / 4 for row in rank.operators)


def test_resnet_without_workers_waits_for_data(shared):
    folder = shared / "data/traces/kineto"
    none, four = (analysed_files(folder / f"resnet50_num_workers_{n}") for n in (0, 4))
    assert kinds(none)[0] == "data" and 0.25 < none.findings[0].share < 0.4
    assert "data" not in kinds(four)
    for other in (four, digest(four)):
        change = diff(none, other)
        assert (change.parts[0].kind, change.parts[0].name) == ("idle", "data")
        assert change.parts[0].change_us > change.change_us > 30_000
        assert "data loading" in change.summary
    assert len(msgspec.json.encode(digest(four))) < 5000


def test_all_collectives_of_the_dlrm_ranks_are_matched(shared):
    across = analysed_files(shared / "data/traces/param/dlrm_kineto").across
    assert (across.matched, across.unmatched) == (8, 0)
    assert all(collective.ranks == list(range(8)) for collective in across.collectives)
    assert sorted(c.name for c in across.collectives) == ["all_reduce"] * 3 + ["all_to_all"] * 5


def test_sampled_ranks_match_only_the_kernels_that_both_kept(shared):
    across = analysed_files(shared / "data/traces/hta/trace_filter").across
    assert (across.matched, across.unmatched, across.straggler) == (5, 10, None)


def test_a_gpu_run_without_kernels_gets_no_rates(shared):
    analysis = analysed_files(shared / "data/traces/hta/distributed_info_unavailable")
    assert "no kernels" in analysis.notes[0]
    assert analysis.ranks[0].shapes and not any(r.flops_per_s for r in analysis.ranks[0].shapes)
