"""Answers, before any case starts, the questions that need torch or the user's code."""

import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

from steplab import __version__
from steplab.core import machine, secrets
from steplab.core.case import Case
from steplab.core.environment import Environment, Gpu, Hardware
from steplab.core.errors import InputError
from steplab.core.setup import Setup
from steplab.run.worker.loading import workload_of
from steplab.train.compiler import check_compile

_LIBRARIES = ("torchvision", "timm", "transformers", "peft", "diffusers", "torch_geometric")
_PACKAGES = ("torch", *_LIBRARIES, "triton", "numpy")
_KERNEL_SETTINGS = {
    "cpu_governor": machine.GOVERNOR,
    "transparent_hugepage": Path("/sys/kernel/mm/transparent_hugepage/enabled"),
}


class PreflightWorker:
    """Bad input is returned, not raised: a raised error would mean that a case failed."""

    def environment(self, variables: dict[str, str]) -> Environment:
        """`variables` are the user's. `os.environ` also has what the launcher added."""
        return Environment(
            host=machine.name(),
            platform=f"{platform.system()} {platform.release()} {platform.machine()}",
            hardware=_hardware(),
            versions=_versions(),
            flags=_flags(variables),
        )

    def compiler(self, setup: Setup) -> InputError | None:
        try:
            check_compile(setup)
        except InputError as error:
            return error
        return None

    def usual_batch(self, case: Case, pickled: bytes | None) -> int | InputError:
        try:
            return workload_of(case, pickled).usual_batch
        except InputError as error:
            return error

    def notes(self, case: Case) -> list[str]:
        return list(workload_of(case, None).notes)

    def has_sharders(self, case: Case, pickled: bytes | None) -> bool:
        return workload_of(case, pickled).has_sharders

    def libraries(self) -> list[str]:
        """What the workloads imported that is slow to import and safe to fork from."""
        return [name for name in list(sys.modules) if name.partition(".")[0] in _LIBRARIES]


def _hardware() -> Hardware:
    cards = [torch.cuda.get_device_properties(i) for i in range(_gpu_count())]
    return Hardware(
        cpu=machine.cpu_name(),
        cores=machine.cores(),
        cpus=machine.cpus(),
        memory_mb=round(psutil.virtual_memory().total / 1e6),
        gpus=[
            Gpu(
                name=c.name,
                memory_mb=round(c.total_memory / 1e6),
                capability=f"{c.major}.{c.minor}",
            )
            for c in cards
        ],
    )


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _versions() -> dict[str, str]:
    versions = {"steplab": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    # A torch built from source differs from night to night under one version number.
    versions |= {"torch": str(torch.__version__), "torch_commit": torch.version.git_version}
    if _gpu_count():
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
        versions["cudnn"] = str(torch.backends.cudnn.version())
        with suppress(AttributeError):  # a build without NCCL
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        with suppress(OSError):
            versions["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return versions


def _flags(variables: dict[str, str]) -> dict[str, str]:
    flags = secrets.hide(variables)
    flags["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
    flags["mkldnn"] = str(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    flags["cudnn_benchmark"] = str(torch.backends.cudnn.benchmark)
    flags["deterministic"] = str(torch.are_deterministic_algorithms_enabled())
    for name, path in _KERNEL_SETTINGS.items():
        with suppress(OSError):
            flags[name] = path.read_text().strip()
    return flags
