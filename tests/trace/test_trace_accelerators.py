"""Another accelerator's trace is never read as a CPU's."""

import pytest
from analysis_files import analysed_files
from reading_files import event, read

from steplab.core.errors import InputError

HOST = event("aten::matmul", 0, 100)
TASK = event("MatMul", 20, 500, cat=None, pid=9)


def named(pid, **args):
    return {"ph": "M", "name": f"process_{next(iter(args))}", "pid": pid, "tid": 0, "args": args}


@pytest.mark.parametrize(
    ("events", "what"),
    [
        ([named(9, name="Ascend Hardware"), TASK], "an Ascend NPU"),
        ([event("Enqueue@aclnnMatmul", cat="enqueue")], "an Ascend NPU"),
        ([named(9, name="python"), named(9, labels="MLU 3"), TASK], "a Cambricon MLU"),
        ([named(9, name="/device:TPU:0"), TASK], "a TPU"),
        ([event("aten::_mps_convolution")], "an Apple GPU"),
        ([event("xccl:all_reduce", cat="user_annotation")], "an Intel XPU"),
        ([event(cat="kernel", pid=9), event(cat="vendor_runtime")], "category vendor_runtime"),
        ([event("aten::convolution_overrideable")], "calls aten::convolution_overrideable"),
        ([named(9, name="Tensor Engine"), TASK], "process Tensor Engine has work"),
    ],
)
def test_it_is_refused_by_name(tmp_path, events, what):
    with pytest.raises(InputError, match=f"{what}.*which steplab does not model"):
        read(tmp_path, [HOST, *events])


@pytest.mark.parametrize(
    "events",
    [
        [named(9, labels="XPU 0")],
        [named(1, name="npu_port.py"), event("npu::later", cat="user_annotation")],
        [event("aten::clamps"), event("collect", cat="gc")],
        [event("mark", 20, 0, cat=None, pid=9)],
        [event("Activity Buffer Request", 20, 500, cat="overhead", pid=-1)],
    ],
)
def test_a_cpu_s_trace_is_not_taken_for_one(tmp_path, events):
    assert read(tmp_path, [HOST, *events]).repairs == []


def test_beside_a_gpu_its_work_is_left_out_with_a_note(tmp_path):
    gpu = [event(cat="cuda_runtime"), event(cat="kernel", pid=0)]
    trace = read(tmp_path, [HOST, *gpu, named(9, name="Ascend Hardware"), TASK])
    assert trace.repairs == ["left out the work of an Ascend NPU, which steplab does not model"]


def test_a_gpu_run_from_before_kineto_is_said_to_show_only_the_host(tmp_path):
    events = [event(cat=None, pid="CPU functions"), event(cat=None, pid="CUDA functions")]
    assert "all times are CPU times" in analysed_files(read(tmp_path, events).path).notes[0]
