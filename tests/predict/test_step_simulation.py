"""Steps that can be worked out by hand. Kernels take hundreds of milliseconds, so that the
microseconds of the host's hooks vanish in the tolerance."""

import random

import pytest
from msgspec.structs import replace
from step_toys import MB, Hardware, all_to_all, host, kernel, layers, step, straight, weight

from steplab.core.errors import Unsupported
from steplab.predict.step import simulator
from steplab.predict.step.buckets import form_buckets


def near(ms):
    return pytest.approx(ms, abs=6)


def parts(prediction):
    b = prediction.breakdown
    return b.compute_ms, b.exposed_comm_ms, b.host_ms, b.bubble_ms


def test_a_kernel_starts_when_its_launch_and_its_stream_allow():
    overheads = host(t1=1000, t2=2000, t3=4000, t4=8000, t5=16000, whole=500)
    assert step(straight([kernel(100)] * 3), overheads=overheads).step_ms == 11 + 300
    assert step(straight([kernel(5)] * 3), overheads=overheads).step_ms == 2 * 15 + 11 + 5
    assert step(straight([kernel(3, launches=3)]), overheads=overheads).step_ms == 11 + 48 + 4
    view = kernel(0, "view", launches=0)
    assert step(straight([view, kernel(100)]), overheads=overheads).step_ms == 1.5 + 11 + 100


def test_a_wait_for_the_device_exposes_the_next_launch():
    overheads = host(t1=10_000)
    waited = step(straight([kernel(100, waits=True), kernel(100)]), overheads=overheads)
    assert parts(waited) == (200, 0, 20, 0)


def test_runs_of_calls_end_as_if_each_kernel_were_simulated():
    rng = random.Random(0)
    for _ in range(20):
        ops = [
            kernel(rng.choice([0.001, 0.01, 0.2]), launches=1, waits=rng.random() < 0.02)
            for _ in range(rng.randrange(1, 600))
        ]
        clock = device = 0.0
        for op in ops:
            clock += 0.030 + 0.007
            device = max(device, clock) + op.flops / 1000
            clock = max(clock + 0.011, device * op.waits)
        found = step(straight(ops), overheads=host(t1=30, t4=7, t3=11)).step_ms
        assert found == pytest.approx(max(clock, device), abs=1e-5)


def test_the_host_cannot_run_far_ahead():
    ops = [kernel(10_000), *[kernel(0)] * 5000]
    found = step(straight(ops), overheads=host(t1=1000)).step_ms
    assert found == pytest.approx(10_000 + 5000 - 1024, abs=128)  # the queue, to within one range


def test_on_a_cpu_the_host_is_the_device_and_ranks_slow_each_other():
    ops, overheads = straight([kernel(100)] * 3), host(t1=10_000, t2=999_000)
    assert step(ops, Hardware("cpu"), overheads).step_ms == 330
    contended = Hardware("cpu", slowdown={2: 1.5})
    assert step(ops, contended, overheads, dp=2).step_ms == near(495)
    assert step(ops, contended, overheads, dp=4).step_ms == near(990)  # on two cores


@pytest.mark.parametrize("accum", [1, 2, 3, 11, 10**9])
def test_accumulation_reduces_and_steps_once(accum):
    found = step(layers(4, update=50), Hardware(per_mb=1), dp=8, accum=accum)
    assert found.step_ms == pytest.approx(1200 * accum + 100 + 50, abs=6, rel=1e-9)
    assert found.breakdown.by_phase_ms["optimizer"] == pytest.approx(50)


def test_buckets_hide_behind_the_backward_pass():
    model = layers(4)
    assert parts(step(model, Hardware(per_mb=1), dp=2)) == near((1200, 100, 0, 0))
    # Transfers of 300 ms queue up behind the first, which starts after one layer's backward.
    assert step(model, Hardware(per_mb=3), dp=2).step_ms == near(400 + 200 + 4 * 300)
    assert step(model, Hardware(per_mb=1), dp=2, bucket_mb=150).step_ms == near(1200 + 200)
    single = step(model, Hardware(per_mb=1), dp=2, allreduce="single")
    assert (single.step_ms, single.breakdown.comm_ms) == near((1200 + 400, 400))


def test_gloo_takes_the_cores_from_the_backward_pass():
    def length(contention):
        hardware = Hardware("cpu", per_mb=1, contention=contention, slowdown={2: 1.0})
        return step(layers(4), hardware, dp=2, threads=1).step_ms

    assert [length(0), length(0.5), length(None)] == near([1300, 1450, 1600])


def test_buffers_are_broadcast_and_a_barrier_is_joined():
    hardware = Hardware(per_mb=1)
    model = replace(layers(1), buffer_bytes=70 * MB)
    assert step(model, hardware, dp=2, barrier=True).step_ms == near(300 + 100 + 70)
    assert {"barrier", "broadcast"} <= {kind for kind, *_ in hardware.asked}


def test_buckets_are_those_of_torch():
    import torch
    import torch.distributed as dist

    rng = random.Random(1)
    for bucket_mb in (25, 25, 25, 0.5, 3, 100):
        sizes = [4 * int(10 ** rng.uniform(1, 6.8)) for _ in range(60)]
        order = rng.sample(range(60), 60)
        weights = [weight(str(i), size, order.index(i)) for i, size in enumerate(sizes)]
        limits = [2**20, 25 * 2**20] if bucket_mb == 25 else [int(bucket_mb * 2**20)]
        tensors = [torch.empty(sizes[i] // 4, device="meta") for i in order]
        theirs, _ = dist._compute_bucket_assignment_by_size(tensors, limits, [False] * 60, order)
        assert [[int(p.name) for p in each] for each in form_buckets(weights, bucket_mb)] == theirs


def test_the_memory_of_replicas():
    """400 MB of weights with 800 of state, 400 of gradients, and 10 for each layer's input."""

    def peak(**keys):
        return step(layers(4), **keys).peak_memory_mb

    assert peak() == 1200 + 400 + 10
    assert peak(accum=2) == 1200 + 400 + 40 + 100
    assert peak(dp=2) == 1200 + 400 + 40 + 100  # the buckets, and one fresh gradient
    assert peak(dp=2, accum=2) == 1200 + 800 + 40 + 100
    assert peak(dp=2, allreduce="single") == 1200 + 800
    assert peak(dp=100, shard="fsdp") == 12 + 40 + 100 + 3 * 100


def test_fsdp_hides_all_but_its_first_gathers_and_its_last_scatter():
    model, keys = layers(4, update=80), {"dp": 8, "shard": "fsdp"}
    found = step(model, Hardware(per_mb=0.5), **keys)
    assert (found.step_ms, found.breakdown.comm_ms) == near((1200 + 3 * 50 + 80 / 8, 12 * 50))
    again = step(model, Hardware(per_mb=0.5), accum=100, **keys)
    assert again.step_ms == pytest.approx(100 * 1350 + 10, rel=0.002)
    blocking = step(model, Hardware("cpu", per_mb=0.5, slowdown={8: 1.0}), **keys)
    assert blocking.step_ms == near(1200 + 12 * 50 + 10)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("accum", [1, 8, 5001])
def test_a_pipeline_fills_and_drains(schedule, accum):
    found = step(layers(8), pp=4, accum=accum, schedule=schedule, loops=1)
    assert parts(found) == near((600 * accum, 0, 0, 600 * 3))
    assert found.plan.cuts == ["layer2", "layer4", "layer6"]


def test_the_schedule_is_searched_within_memory():
    model = layers(8, kept=1000, mb=1)
    free = step(model, pp=4, accum=16)
    assert free.step_ms < 600 * 19 and free.plan.schedule != "1f1b"
    tight = step(model, pp=4, accum=16, limit=5500 * MB)
    assert tight.fits and tight.step_ms > free.step_ms
    hopeless = step(model, pp=4, accum=16, limit=MB)
    assert not hopeless.fits and hopeless.step_ms > free.step_ms


def test_manual_cuts_messages_and_tied_weights():
    keys = {"pp": 2, "accum": 1, "cuts": "layer1", "schedule": "1f1b"}
    found = step(layers(4, sent=30, tied=70), Hardware(per_mb=1), **keys)
    assert found.plan.stages[0].modules == ["layer0"]
    assert found.step_ms == near(1200 + 2 * 30 + 70)
    # The first stage reduces its 170 MB last. The second starts on its 370 MB 230 ms earlier.
    both = step(layers(4, sent=30, tied=70), Hardware(per_mb=1), dp=2, **keys)
    assert both.step_ms == near(1260 + 170 + 70)
    with pytest.raises(Unsupported, match="did you mean 'layer"):
        step(layers(4), pp=2, cuts="layer9")


def test_a_pipeline_lies_within_a_node_and_its_replicas_across_them():
    def length(**keys):
        hardware = Hardware(per_mb=1, between_nodes=10)
        model = layers(2, mb=10, sent=30)
        return step(model, hardware, pp=2, schedule="1f1b", **keys).step_ms

    assert length(dp=4) == near(600 + 60 + 10)
    assert length(dp=4, nodes=2) == near(600 + 60 + 100)
    assert length(nodes=2) == near(600 + 600)


def test_an_all_to_all_waits_for_the_last_rank_and_the_largest_volume():
    ranks = [
        straight([kernel(before), all_to_all(mb, 2), kernel(after)], ranks=2)
        for before, mb, after in [(100, 80, 300), (500, 20, 100)]
    ]
    found = step(ranks, Hardware(per_mb=1), dp=2)
    assert parts(found) == near((500, 80, 0, 300))


def test_an_all_to_all_runs_beside_the_calls_that_do_not_need_it():
    ops = [all_to_all(80, 2), kernel(50), kernel(100)]
    ranks = [straight(ops, {0: 2}, ranks=2)] * 2
    assert parts(step(ranks, Hardware(per_mb=1), dp=2)) == near((150, 30, 0, 0))


def test_a_recomputed_call_costs_the_host_as_much_again():
    model = straight([kernel(0), kernel(0, "elementwise")])
    once, other = model.first.calls
    again = replace(once, phase="backward", repeated=True)
    calls = [once, again, replace(other, phase="backward", opens=False)]
    model = replace(model, first=replace(model.first, calls=calls))
    assert step(model, overheads=host(t1=1000, t2=2000, t3=4000)).step_ms == 3 * 7


def test_the_fallback_share_and_the_operators():
    found = step(straight([kernel(30), kernel(30), kernel(20, "unknown")]), accum=50)
    assert found.fallback_share == pytest.approx(0.25)
    assert [(op.calls, op.total_ms) for op in found.operators] == [(100, 3000), (50, 1000)]


def test_any_step_adds_up_and_long_ones_follow_from_short_ones(monkeypatch):
    rng = random.Random(2)
    for _ in range(40):
        sizes = {key: rng.randrange(1, 300) for key in ("forward", "backward", "update", "mb")}
        model = layers(rng.randrange(6, 10), sent=rng.randrange(40), tied=rng.randrange(2), **sizes)
        keys = {
            "dp": rng.choice([1, 2, 64]),
            "pp": rng.choice([1, 1, 2, 3]),
            "accum": rng.choice([1, 2, 7, 60]),
            "shard": rng.choice(["none", "fsdp"]),
            "allreduce": rng.choice(["buckets", "single"]),
            "schedule": rng.choice(["1f1b", "gpipe", "interleaved", "zero-bubble"]),
        }
        keys |= {"loops": 1 + (keys["schedule"] == "interleaved"), "loop_batch": 3, "prefetch": 0}
        hardware = Hardware(rng.choice(["cpu", "cuda"]), rng.random(), contention=rng.random())
        arguments = (model, hardware, host(t1=rng.choice([0, 20_000, 200_000])))
        found = step(*arguments, **keys)
        assert sum(parts(found)) == pytest.approx(found.step_ms), keys
        for shares in (found.breakdown.by_kind_ms, found.breakdown.by_phase_ms):
            assert sum(shares.values()) == pytest.approx(found.breakdown.compute_ms)
        with monkeypatch.context() as patch:
            patch.setattr(simulator, "_LENGTHS", (100, 101))
            patch.setattr(simulator.PipelinedStep, "lengths", lambda *_: (100, 101))
            assert step(*arguments, **keys).step_ms == pytest.approx(found.step_ms, rel=0.02), keys
