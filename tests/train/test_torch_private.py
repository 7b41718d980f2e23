"""What steplab assumes of each private torch API. After an upgrade, these show what changed."""

import ast
import inspect
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from steplab.predict.recording import torch_private as recording
from steplab.sim.schedules import Action
from steplab.train import torch_private as train
from steplab.train.inspection.calls import intercept_calls
from steplab.train.pipeline import torch_private as pipeline

aten = torch.ops.aten


@pytest.fixture
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


class Seen(train.OperatorMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator.overloadpacket)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("module", [train, pipeline, recording])
def test_every_function_of_a_torch_private_module_is_tested(module):
    name = next(name for name, value in globals().items() if value is module)
    tried = set(re.findall(rf"\b{name}\.(\w+)", Path(__file__).read_text("utf-8")))
    body = ast.parse(inspect.getsource(module)).body
    public = {n.name for n in body if isinstance(n, ast.FunctionDef) and n.name[0] != "_"}
    assert public - tried == set()


def test_ddp(alone):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    train.hide_from_ddp(model, ["0.weight"])
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    assert set(ddp.parameters_to_ignore) == {"0.weight"}
    assert ddp.bucket_bytes_cap < 2**20
    train.raise_dynamo_bucket_size(ddp)
    assert ddp.bucket_bytes_cap == 2**20
    before = model[1].weight.clone()
    train.broadcast_from_first(list(model.parameters()), alone)
    assert torch.equal(model[1].weight, before)


def test_the_backward_pass():
    events, source = [], torch.ones(2, requires_grad=True)
    number = recording.next_node_number()
    doubled = source * 2
    assert recording.node_number(doubled.grad_fn) == number

    def inside(_):
        train.after_backward(lambda: events.append(source.grad.tolist()))
        events.extend([train.in_backward(), recording.running_node() is doubled.grad_fn])

    doubled.register_hook(inside)
    doubled.sum().backward()
    assert events == [True, True, [2, 2]]
    assert not train.in_backward() and recording.running_node() is None


def test_what_autograd_keeps():
    source = torch.ones(3, requires_grad=True)
    output = source.sin().sum()
    assert [kept.data_ptr() for kept in pipeline.saved_for_backward([output])] == [
        source.data_ptr()
    ]
    assert len(train.autograd_nodes([output])) == 3


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_name_by_which_a_checkpoint_is_known(checkpointed):
    names, source = set(), torch.ones(1, requires_grad=True)
    sys.setprofile(lambda frame, *_: names.update(frame.f_code.co_names))
    try:
        checkpoint(torch.sin, source, use_reentrant=False) if checkpointed else source.sin()
    finally:
        sys.setprofile(None)
    assert pipeline.mentions_checkpoint(names) == checkpointed


def test_a_checkpoint_calls_no_autograd_function_but_the_one_we_know():
    called = []

    def around(function, run, args, kwargs):
        called.append(function)
        return run(*args, **kwargs)

    with intercept_calls(around):
        checkpoint(torch.sin, torch.ones(2, requires_grad=True), use_reentrant=False)
    assert all(map(pipeline.is_checkpoint_helper, called))
    assert not pipeline.is_checkpoint_helper(torch.autograd.Function)


def test_an_rnn_is_told_of_its_new_weights():
    model = nn.Sequential(nn.GRU(2, 2))
    model[0].weight_ih_l0 = nn.Parameter(torch.ones(6, 2))
    model[0].flatten_parameters = lambda: calls.append("flattened")
    calls = []
    pipeline.refresh_rnns(model)
    calls.append("refreshed")
    model(torch.ones(3, 2))
    assert calls == ["flattened", "refreshed"]


def test_identities():
    tensor, generator = torch.ones(4), torch.Generator()
    before = train.version(tensor)
    tensor[:2].add_(1)
    assert train.version(tensor) == before + 1
    assert pipeline.storage_id_of(tensor[1:]) == pipeline.storage_id_of(tensor)
    assert pipeline.storage_id_of(tensor.clone()) != pipeline.storage_id_of(tensor)
    assert pipeline.storage_id_of(tensor.to_sparse()) is None
    assert pipeline.generator_id(generator) != pipeline.generator_id(torch.default_generator)
    borrowed = torch.empty(0).set_(recording.storage_at(tensor.data_ptr(), tensor.nbytes))
    assert borrowed.tolist() == [2, 2, 1, 1]


def test_hooks_and_transforms():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_full_backward_hook(print)
    module.register_forward_hook(print)
    assert pipeline.hook_counts(module) == (2, 1)
    inside = torch.vmap(lambda x: x * pipeline.in_function_transform())(torch.ones(1))
    assert inside.item() == 1 and not pipeline.in_function_transform()


def test_sparse_tensors():
    sparse = recording.sparse_of(torch.tensor([[2]]), torch.tensor([5.0]), (3,), True)
    both = train.sparse_sum(sparse, sparse)
    assert both.to_dense().tolist() == [0, 0, 10]
    assert train.stored_values(both).tolist() == [5, 5]
    assert [part.tolist() for part in recording.sparse_parts(both)] == [[[2, 2]], [5, 5]]


def test_lists_of_tensors():
    tensors = [torch.zeros(1), torch.zeros(1, dtype=torch.bfloat16)]
    assert len(train.by_dtype(tensors)) == 2
    train.copy_all(tensors, [torch.tensor([1.0]), torch.tensor([1.5], dtype=torch.bfloat16)])
    train.foreach("add_", tensors, 0.5)
    train.multiply_all(tensors, torch.tensor(2.0))
    assert train.total_norm(tensors).item() == 5
    assert train.map_leaves(float, {"a": tensors}) == {"a": [3, 4]}


def test_loss_scaling():
    scale, good, overflow = torch.tensor(8.0), torch.tensor(0, dtype=torch.int32), torch.zeros(())
    gradient = torch.tensor([8.0])
    train.unscale_all([gradient], 1 / scale, overflow)
    train.update_scale(scale, good, overflow, interval=1)
    assert (gradient.item(), overflow.item(), scale.item()) == (1, 0, 16)
    train.unscale_all([gradient / 0], 1 / scale, overflow)
    train.update_scale(scale, good, overflow, interval=1)
    assert (overflow.item(), scale.item()) == (1, 8)
    weights = [nn.Parameter(torch.ones(1))]
    assert train.skips_on_device(torch.optim.AdamW(weights, fused=True))
    assert not train.skips_on_device(torch.optim.AdamW(weights))


def test_dynamo_s_counters():
    def broken(source):
        source = source.sin()
        torch._dynamo.graph_break()
        return source.cos()

    seconds, graphs = train.compile_totals()
    torch.compile(broken, backend=train.backend_function("eager"))(torch.ones(2))
    later, more = train.compile_totals()
    assert later > seconds and more == graphs + 2
    assert any(place.startswith(__file__) for _, place in train.graph_breaks())


def test_the_compiler_s_settings(monkeypatch):
    from torch._dynamo import config as dynamo
    from torch._dynamo import utils
    from torch._inductor import codecache, config

    assert train.inductor_option_types()["max_autotune"] is bool
    assert train.inductor_mode_options("max-autotune")["max_autotune"]
    assert train.with_freezing(lambda: config.freezing)() and not config.freezing
    assert train.with_side_effects_once(
        lambda: dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint
    )()
    with config.patch(fallback_random=False):
        train.use_eager_rng()
        assert config.fallback_random
    # A real lookup needs a C++ compiler and half a minute, so the counters are moved by hand.
    monkeypatch.setitem(
        utils.counters, "inductor", {"fxgraph_cache_hit": 2, "fxgraph_cache_miss": 1}
    )
    assert train.cache_lookups() == (2, 1)
    assert all(f'"fxgraph_cache_{end}"' in inspect.getsource(codecache) for end in ("hit", "miss"))


def test_schemas():
    add = recording.operator_named("aten::add_.Tensor")
    assert add is aten.add_.Tensor and recording.short_name(add) == "add_"
    assert recording.written_arguments(add) == ((0, "self"),)
    assert recording.return_types(add) == ["Tensor"]
    assert recording.by_name(add, [1], {"other": 2}) == {"self": 1, "other": 2, "alpha": 1}
    images = torch.ones(2, 3, 4, 4)
    assert not recording.prefers_channels_last(images)
    assert recording.prefers_channels_last(images.contiguous(memory_format=torch.channels_last))


def test_the_dispatcher():
    square = torch.ones(2, 2, requires_grad=True)
    assert "mm" in recording.autocast_operators("cpu") & recording.autocast_operators("cuda")
    with torch.autocast("cpu"), recording.without_autocast():
        assert (square @ square).dtype == torch.float32
    with torch.device("meta"), recording.without_function_modes():
        assert torch.ones(1).device.type == "cpu"
    assert recording.whole(aten.mm, square, square).grad_fn is None
    with recording.replaced("AutogradCPU", {"square": lambda source: source + 6}):
        assert square.square().max() == 7
        assert recording.composite(aten.square.default, square).max() == 1
    assert square.square().max() == 1


def test_new_groups_take_the_default_timeout(alone, monkeypatch):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        monkeypatch.setattr(dist.distributed_c10d, name, timedelta(minutes=1))
    train.set_default_timeout(day := timedelta(days=1))
    assert dist.new_group([0])._get_backend(torch.device("cpu")).options._timeout == day
    assert dist.distributed_c10d._get_default_timeout("nccl") == day


def test_a_functional_all_gather_is_a_coalesced_one(alone):
    from torch.distributed._functional_collectives import all_gather_tensor

    library = train.split_coalesced_all_gathers.__wrapped__("CPU")  # not kept for later tests
    try:
        with torch.profiler.profile() as profile:
            assert all_gather_tensor(torch.arange(3), 0, alone).tolist() == [0, 1, 2]
    finally:
        library._destroy()
    assert "c10d::allgather_" in {event.name for event in profile.events()}


def test_custom_operators_are_told_from_torch_s():
    custom = torch.library.custom_op(
        "steplab_test::same", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    stock = torch.relu, torch.Tensor.add, nn.functional.gelu, aten.mm, aten.mm.default
    assert all(map(pipeline.is_stock, stock))
    packet = torch.ops.steplab_test.same
    assert not any(map(pipeline.is_stock, (packet, packet.default, lambda x: custom(x))))


class Reductions(train.OperatorMode):
    def __init__(self):
        super().__init__()
        self.sums = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.sums.append(recording.is_sum(args[2]))
        return operator(*args, **(kwargs or {}))


def test_a_fake_process_group():
    with recording.fake_process_group(rank=3, ranks=64):
        assert dist.get_rank() == 3
        assert recording.group_of(dist.group.WORLD.boxed()) is dist.group.WORLD
        assert dist.get_backend(dist.new_group([1, 3], backend="gloo")) == "fake"
        work = dist.Work.unbox(recording.finished_work([torch.ones(1)]))
        assert work.wait() and work.get_future().value()[0] == 1
        with Reductions() as reductions:
            for kind in (dist.ReduceOp.SUM, dist.ReduceOp.MAX):
                dist.all_reduce(torch.ones(1), kind)
        assert reductions.sums == [True, False]
    assert not dist.is_initialized()


def test_dtensors_under_a_recording():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    with recording.fake_process_group(rank=1, ranks=2):
        mesh, shard = init_device_mesh("cpu", (2,)), torch.ones(3)
        split, partial = (DTensor.from_local(shard, mesh, [p]) for p in (Shard(0), Partial()))
        assert recording.inner_tensors(split)[0].shape == (3,) and not recording.inner_tensors(
            shard
        )
        assert recording.dispatches_itself(DTensor) and not recording.dispatches_itself(
            nn.Parameter
        )
        add = aten._foreach_add_.List
        assert [type(each[0]) for each in recording.on_shards(add, ([split], [split]))] == [
            torch.Tensor
        ] * 2
        assert recording.on_shards(add, ([split], [partial])) is None
        called = []
        with recording.around_fsdp_hooks(lambda f: lambda *a: called.append(f) or f(*a)):
            fully_shard(nn.Linear(2, 2), mesh=mesh)(torch.ones(2)).sum().backward()
        assert len(set(called)) == 4


def test_what_a_recording_asks_of_modes_and_autograd():
    weight, seen = torch.ones(2, requires_grad=True), []
    assert recording.kernel_on_cpu(aten.neg.default, (weight,), {}).grad_fn is None
    with torch._subclasses.FakeTensorMode():
        assert recording.in_fake_mode()
    with (mode := torch.overrides.BaseTorchFunctionMode()):
        assert recording.is_active(mode)
    assert not (recording.in_fake_mode() or recording.is_active(mode))
    with recording.around_backward(lambda run, roots, graph: seen.append(graph) or run()):
        weight.sum().backward(retain_graph=True)
        torch.autograd.grad(weight.sum(), weight, create_graph=True)
    assert seen == [False, True] and weight.grad is not None
    with recording.list_kernels_on_cpu():
        assert sys.modules["torch.optim.optimizer"]._default_to_fused_or_foreach([weight], False)[1]


def test_the_pipeline_runtime_keeps_our_order(alone):
    from torch.distributed.pipelining import PipelineStage

    stage = PipelineStage(nn.Linear(1, 1), 0, 1, torch.device("cpu"))
    order = [("F", 0), ("F", 1), ("I", 0), ("B", 1), ("W", 0)]
    schedule = pipeline.schedule_of([stage], [[Action(k, 0, n) for k, n in order]], 2, trains=True)
    steps = [str(action) for action in schedule.pipeline_order_with_comms[0]]
    kept = [step for step in steps if re.fullmatch(r"0[FBIW]\d", step)]
    assert kept == [f"0{kind}{number}" for kind, number in order]


def test_autograd_calls_hooks_from_dicts_that_can_be_edited_and_shared():
    first, second = (torch.ones(2, requires_grad=True) for _ in range(2))
    assert train.gradient_hooks(first) == (None, None)
    train.share_gradient_hooks(first, second)
    handle = first.register_hook(torch.neg)
    second.register_post_accumulate_grad_hook(torch.neg)
    before, after = train.gradient_hooks(second)
    assert list(before.values()) == list(after.values()) == [torch.neg]
    before[handle.id] = lambda grad: 3 * grad
    after.clear()
    second.sum().backward()
    assert second.grad.tolist() == [3, 3]


def test_a_module_reads_its_tensors_and_hooks_from_tables():
    module = torch.nn.BatchNorm1d(2)
    parameters, buffers = train.tensor_tables(module)
    parameters["weight"], buffers["running_mean"] = weight, mean = torch.ones(2), torch.ones(2)
    assert module.weight is weight and module.running_mean is mean
    module.register_forward_pre_hook(print), module.register_forward_hook(repr)
    assert train.forward_hooks(module) == [print, repr]


def test_a_backward_hook_hangs_on_one_autograd_function():
    module = torch.nn.Tanh()
    module.register_full_backward_hook(print)
    step = module(torch.ones(1, requires_grad=True)).grad_fn
    assert pipeline.is_backward_hook_function(step._forward_cls)


def test_norms_of_fp16_tensors_do_not_overflow():
    large = torch.full((4,), 60_000.0, dtype=torch.float16)
    assert [each.item() for each in train.norms([large, large[:0]])] == [120_000, 0]


def test_a_cast_can_pass_for_a_parameter_and_run_first():
    weight, order = nn.Parameter(torch.ones(2)), []
    weight.gain, cast = 3, weight.bfloat16()
    other = torch.ones(2, requires_grad=True) * 2
    train.copy_attributes(weight, cast)
    train.mark_as_parameter(cast)
    train.copy_attributes(cast, other)
    assert isinstance(cast, nn.Parameter) and not isinstance(other, nn.Parameter)
    assert other.gain == 3 and not train.is_wrapper(cast)
    train.run_first_in_backward(cast)
    cast.register_hook(lambda _: order.append("cast"))
    other.register_hook(lambda _: order.append("other"))
    (cast * other).sum().backward()
    assert order == ["cast", "other"]


def test_own_storage(alone):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    plain = torch.ones(2)
    wrapped = distribute_tensor(plain, init_device_mesh("cpu", (1,)))
    tensors = plain, nn.Parameter(plain), plain.to_sparse(), wrapped
    assert list(map(train.has_own_storage, tensors)) == [True, True, False, False]


def test_storages(alone):
    tensor = torch.ones(2, 2)
    assert not train.shares_storage(tensor)
    view = train.untracked_view(tensor, (4,))
    assert train.shares_storage(tensor) and view._base is None
    own = train.storages_of([view])
    assert train.storages_written(aten.relu_.default, (tensor,), {}) == own
    assert train.storages_written(aten.neg.out, (view + 1,), {"out": view}) == own
    assert train.storages_written(torch.ops.c10d.allreduce_.default, ([tensor],), {}) == own
    assert train.written_arguments(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert not train.storages_written(aten.relu.default, (tensor,), {})
    moved = torch.ops._c10d_functional.all_to_all_single(view, [4], [4], alone.group_name)
    train.wait_for_collective(moved)
    train.wait_for_collective(moved)  # a second wait does nothing
    assert torch.equal(moved, view)


def test_attention_is_seen_also_while_it_is_traced():
    seen, x = [], torch.ones(1, 1, 2, 2)

    def wrapper(attention, *args, **kwargs):
        seen.append(train.is_tracing())
        return attention(*args, **kwargs)

    def attend():
        return nn.functional.scaled_dot_product_attention(x, x, x)

    with train.around_attention(x.device, wrapper):
        torch.compile(attend, backend="eager")()
    attend()
    assert seen[0] and seen.count(False) == 1


def test_meshes_and_shards(alone):
    root = DeviceMesh("cpu", [[[0]]], mesh_dim_names=("a", "b", "c"))
    flat = train.flatten_mesh(root["a", "c"], "a+c")
    assert train.flatten_mesh(root["a", "c"], "a+c") is flat
    assert train.concatenate_meshes([flat, root["b"]]).mesh_dim_names == ("a+c", "b")
    placement = train.strided_shard(1, 2)
    assert (placement.dim, placement.split_factor) == (1, 2) and not placement.is_replicate()
    tensor, other = DTensor.from_local(torch.zeros(2), flat), torch.ones(2)
    train.set_shard(tensor, other)
    whole = torch.empty(2)
    train.all_gather_flat(whole, tensor.to_local(), alone)
    assert torch.equal(whole, other)


def test_muon_orthogonalizes_through_one_function():
    weight, shapes = nn.Parameter(torch.ones(2, 3)), []
    weight.grad = torch.ones(2, 3)

    def wrapper(orthogonalize, update, *settings):
        shapes.append(update.shape)
        return orthogonalize(update, *settings)

    with train.around_newton_schulz(wrapper):
        torch.optim.Muon([weight]).step()
    torch.optim.Muon([weight]).step()
    assert shapes == [(2, 3)]


def test_a_module_s_table_of_submodules():
    model = nn.Sequential(nn.ReLU())
    train.submodule_table(model)["0"] = nn.Tanh()
    assert isinstance(model[0], nn.Tanh)


def test_dispatch_modes_can_be_suspended():
    class Refusing(train.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise LookupError

    with Refusing():
        with recording.without_dispatch_modes():
            ones = torch.ones(2)
        with pytest.raises(LookupError):
            ones + 1
