"""The bundled sweeps of the performance model, and the sums of their errors."""

from collections import Counter

import pytest

from steplab.core.environment import Gpu
from steplab.predict import validation_tables
from steplab.predict.result import PredictResult
from steplab.predict.validate import describes_gpu
from steplab.predict.validation_result import Validation
from steplab.run.cases.matrix import expand
from steplab.run.cases.sweep_file import read_sweep
from steplab.sim.hardware.files import builtin_names, load_profile
from steplab.zoo import catalogue


def results(sweep):
    return [
        PredictResult(
            workload=case.workload,
            setup=case.setup.resolve(usual_batch=0, device="cpu", cores=2),
            status="ok",
        )
        for case, _ in expand(read_sweep(sweep).matrices)
    ]


def test_perf_model_is_the_published_experiment():
    cases = results("perf-model")
    kinds = validation_tables.scalings(cases)

    def totals(name, *wanted):
        chosen = (c for c, kind in zip(cases, kinds, strict=True) if kind in wanted)
        return {(c.setup.global_batch, c.setup.dp) for c in chosen if c.workload == name}

    fixed = ("one device", "strong scaling")
    gpus, shares = (1, 2, 4, 8), (512, 1024, 2048, 4096)
    assert totals("DLRM_DDP", *fixed) == {(total, dp) for total in shares for dp in gpus}
    assert totals("DLRM_DDP", "weak scaling") == {
        (share * dp, dp) for share in shares for dp in gpus if share * dp > 4096
    }
    assert totals("xlnet", *fixed) == {(n, dp) for n in (4, 8, 16) for dp in gpus if n >= dp}
    assert totals("resnet50", *kinds) == {(n, 1) for n in (8, 16, 32, 64, 128)}
    assert Counter(kinds) == {"one device": 47, "strong scaling": 78, "weak scaling": 24}


def test_the_quick_sweep_has_the_same_models_and_scalings():
    quick, full = results("perf-model-quick"), results("perf-model")
    assert {c.workload for c in quick} == {c.workload for c in full} <= set(catalogue.entries())
    assert set(validation_tables.scalings(quick)) == set(validation_tables.scalings(full))
    assert max(c.setup.ranks * c.setup.threads for c in quick) == 2


def test_errors_of_opposite_signs_do_not_cancel():
    cases = results("perf-model-quick")
    dlrm = [case for case in cases if case.workload == "DLRM_DDP"]
    for case, error in zip(dlrm, (0.02, -0.04, 0.08), strict=True):
        case.validation = Validation(status="ok", step_ms=1, step_error=error)
    summary = validation_tables.summarise(cases)
    assert summary["by_model"] == {"DLRM_DDP": summary["all"]}
    assert summary["all"]["step"].geometric_mean == pytest.approx(0.04)
    assert {kind: each["step"].worst for kind, each in summary["by_scaling"].items()} == {
        "one device": 0.02,
        "strong scaling": 0.04,
        "weak scaling": 0.08,
    }
    shown = [line.plain.split() for line in validation_tables.lines(cases, 100)]
    assert ["all", "3", "4.0%", "4.7%", "8.0%"] in shown


@pytest.mark.parametrize(
    ("name", "gib", "profiles"),
    [
        ("NVIDIA H100 80GB HBM3", 79.2, ["h100-sxm"]),
        ("NVIDIA H100 PCIe", 79.2, ["h100-pcie"]),
        ("NVIDIA A100-SXM4-40GB", 39.4, ["a100-sxm-40"]),
        ("NVIDIA A100 80GB PCIe", 79.2, ["a100-pcie-80"]),
        ("NVIDIA L40S", 44.4, ["l40s"]),
        ("NVIDIA GeForce RTX 3090", 23.7, ["rtx3090"]),
        ("NVIDIA GeForce RTX 3090 Ti", 23.7, []),
        ("Tesla T4", 14.6, ["t4"]),
    ],
)
def test_a_built_in_profile_is_validated_only_on_its_own_gpu(name, gib, profiles):
    gpu = Gpu(name=name, memory_mb=gib * 2**30 / 1e6, capability="")
    assert [each for each in builtin_names() if describes_gpu(load_profile(each), gpu)] == profiles
