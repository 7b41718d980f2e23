"""Every use that pipelines make of a private torch API."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steplab.simulate.schedules import Action


def schedule_of(
    stages: list[Any], actions: Sequence[Sequence[Action]], micro_batches: int, trains: bool
) -> Any:
    """torch's pipeline runtime, on an order of our own. The last stage returns its loss."""
    from torch.distributed.pipelining import schedules

    kinds = {
        "F": schedules.FORWARD,
        "B": schedules.FULL_BACKWARD,
        "I": schedules.BACKWARD_INPUT,
        "W": schedules.BACKWARD_WEIGHT,
    }
    loss = (lambda outputs, target: outputs[0]) if trains else None
    schedule = schedules._PipelineScheduleRuntime(stages, micro_batches, loss, scale_grads=False)
    schedule.pipeline_order = {
        rank: [schedules._Action(each.stage, kinds[each.kind], each.micro_batch) for each in own]
        for rank, own in enumerate(actions)
    }
    schedule._prepare_schedule_with_comms(schedule.pipeline_order)
    return schedule


def hook_counts(module: nn.Module) -> tuple[int, int]:
    """The module's hooks that are set up before its forward, and those that run after it."""
    early = (module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return sum(map(len, early)), len(module._forward_hooks)


def in_function_transform() -> bool:
    """Whether vmap, grad or their like is running, whose tensors are wrappers."""
    return torch._C._are_functorch_transforms_active()


def memory_of(tensor: Tensor) -> int | None:
    """Equal for tensors that share memory, as long as both live."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def names_a_checkpoint(names: Container[str]) -> bool:
    """Whether code with these names ran `checkpoint(use_reentrant=False)`."""
    return "_checkpoint_hook" in names


def identity_of(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


def saved_for_backward(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors that autograd keeps for these outputs. A checkpoint's are not among them."""
    for step in backward_steps(outputs):
        for name in dir(step):
            if name.startswith("_raw_saved_"):
                saved = getattr(step, name)
                kept = (each.data for each in (saved if isinstance(saved, tuple) else [saved]))
                yield from (tensor for tensor in kept if isinstance(tensor, Tensor))


def backward_steps(outputs: Sequence[Tensor]) -> set[Any]:
    """The nodes of autograd's graph behind these tensors."""
    pending = [tensor.grad_fn for tensor in outputs if tensor.grad_fn]
    seen = set(pending)
    while pending:
        fresh = {step for step, _ in pending.pop().next_functions if step} - seen
        seen |= fresh
        pending += fresh
    return seen
