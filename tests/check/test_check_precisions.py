"""`check` passes correct mixed-bf16 and fp8 steps, and finds gross faults in them."""

import dataclasses

import pytest
from workloads import nets

import steplab

KEYS = {"device": "cpu", "threads": 1, "batch": 64}


def test_correct_steps_are_ok():
    for precision, coarsest in (("mixed-bf16", 0.15), ("fp8", 0.5)):
        result = steplab.check(nets.mlp(), precision=precision, accum=2, **KEYS)
        assert (result.status, result.findings) == ("ok", [])
        assert result.error < result.resolution < coarsest
        assert any("no float8 products" in note for note in result.notes) == (precision == "fp8")


def with_a_wrong_cast(model):
    """Runs in the worker. The plain loop does not use these casts."""
    from steplab.train.weight_casts import _WeightCast

    _WeightCast.backward = staticmethod(lambda _, grad: (2 * grad.float(), None))
    return model()


@pytest.mark.parametrize("precision", ["mixed-bf16", pytest.param("fp8", marks=pytest.mark.slow)])
def test_a_doubled_gradient_is_wrong(precision):
    workload = nets.mlp()
    faulty = dataclasses.replace(workload, model=lambda: with_a_wrong_cast(workload.model))
    result = steplab.check(faulty, precision=precision, **KEYS)
    assert result.status == "wrong"
    assert "times what it should be" in result.reason
