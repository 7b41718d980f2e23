"""Joins the process group, and chooses this rank's device."""

import atexit
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from steplab.core.errors import InputError, Unsupported
from steplab.core.setup import Setup
from steplab.train import torch_private

_NEVER = timedelta(days=20)  # in milliseconds, this still fits a socket's 32-bit timeout


def default_device() -> str:
    """The accelerator if there is one."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def world_size() -> int:
    """The processes that were launched together, whether or not they have joined yet."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def require_ranks(setup: Setup) -> None:
    """Raises InputError unless exactly as many processes were launched as the setup needs."""
    if (launched := world_size()) != setup.ranks:
        keys = ["dp", *(key for key in ("tp", "cp") if getattr(setup, key) > 1), "pp"]
        product = " × ".join(f"{key} {getattr(setup, key)}" for key in keys)
        raise InputError(
            f"{product} needs {setup.ranks} process(es), but this script runs on {launched}; "
            f"launch it with `torchrun --standalone --nproc-per-node {setup.ranks} SCRIPT`, "
            f"or set {', '.join(keys[:-1])} and pp so that their product is {launched}"
        )


def machines(asked: int | None) -> int:
    """The number of nodes that the ranks run on. Raises InputError if it differs from `asked`."""
    launched = os.environ.get("GROUP_WORLD_SIZE")
    if launched is None and world_size() > 1:
        return asked or 1  # the launcher is not torchrun, and does not give the number
    if asked not in (None, count := int(launched or 1)):
        raise InputError(
            f"nodes is {asked}, but this script runs on {count} node(s); launch it with `torchrun "
            f"--nnodes {asked}`, or leave nodes unset"
        )
    return count


def join(device: str | torch.device) -> torch.device:
    """Joins the process group unless alone or already in it. Returns this rank's device."""
    own = _own_device(torch.device(device).type)
    if world_size() == 1:
        return own
    if (limit := timeout()) is not None:
        torch_private.set_default_timeout(limit)  # for groups that the workload makes itself
    if not dist.is_initialized():
        _start(own)
    if own.type == "cuda" and _on_gloo(own):
        torch_private.split_coalesced_all_gathers("CUDA")
    return own


def timeout() -> timedelta | None:
    """The timeout for a new process group. In a user's script it is None: torch's default.

    In a command's worker it is endless, because the command enforces its own time limit. NCCL would
    give up after 10 minutes and gloo after 30, while another rank may still be compiling.
    """
    return _NEVER if in_worker() else None


def in_worker() -> bool:
    """Whether a steplab command started this process, as opposed to the user."""
    return "STEPLAB_WORKER_GROUP" in os.environ


def ranks_per_gpu() -> int:
    """The most ranks that share one of this machine's GPUs."""
    return -(-int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) // torch.cuda.device_count())


def message_device(device: torch.device, group: dist.ProcessGroup) -> torch.device:
    """The device that a tensor must be on for `send` and `recv`. gloo reads host memory only."""
    return torch.device("cpu") if _on_gloo(device, group) else device


def _on_gloo(device: torch.device, group: dist.ProcessGroup | None = None) -> bool:
    """A script that starts the group itself may name a backend for each kind of device."""
    return f"{device.type}:gloo" in dist.get_backend_config(group)


def _start(own: torch.device) -> None:
    nccl = own.type == "cuda" and ranks_per_gpu() == 1  # NCCL refuses two ranks on one GPU
    # No `device_id`: with it, NCCL puts all of a group's sends and receives on one stream, so a
    # stage's message to one neighbour waits for its message to the other.
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        init_method=os.environ.get("STEPLAB_RENDEZVOUS") or "env://",
        rank=int(os.environ.get("RANK", -1)),
        world_size=world_size(),
        timeout=timeout(),
    )
    atexit.register(_leave)
    if nccl:
        # A barrier uses the GPU that the group last used, or else guesses one from the rank.
        dist.all_reduce(torch.zeros(1, device=own))
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


def _own_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unsupported("device cuda needs a GPU, and torch finds none here; try device cpu")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _leave() -> None:
    """A group whose threads outlive the interpreter can abort the process as it exits."""
    if dist.is_initialized():
        dist.destroy_process_group()
