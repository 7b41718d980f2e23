"""One rank's part in `doctor`."""

import os
import shutil
import statistics

import torch
import torch.distributed as dist

from steplab.core.errors import CaseFailed
from steplab.run.doctor.result import LARGE_BYTES, DoctorFinding
from steplab.run.doctor.worker import noise
from steplab.train import group
from steplab.train.meters import meter_for

_REPEATS = 7


class DoctorWorker:
    def examine(self) -> list[DoctorFinding]:
        return [*_tools(), *noise.find()]

    def reach(self, kind: str) -> tuple[str, float, float]:
        """Returns the backend's name, and the seconds of a small and of a large all-reduce."""
        device = group.join(kind)
        total = torch.tensor(dist.get_rank() + 1.0, device=device)
        dist.all_reduce(total)
        if total.item() != sum(range(1, dist.get_world_size() + 1)):
            raise CaseFailed("error", "an all-reduce gave a wrong sum")
        small, large = (_seconds(torch.zeros(n, device=device)) for n in (1, LARGE_BYTES // 4))
        return dist.get_backend(), small, large


def _seconds(tensor: torch.Tensor) -> float:
    meter, times = meter_for(tensor.device.type), []
    for _ in range(_REPEATS):
        start = meter.now()
        dist.all_reduce(tensor)
        times.append(meter.now() - start)
    return statistics.median(times)


def _tools() -> list[DoctorFinding]:
    found = []
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        found.append(
            DoctorFinding(
                "tools", "warning", f"{compiler} is not on PATH, and Inductor needs it to compile"
            )
        )
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") is not None
        why = "see CUDA_VISIBLE_DEVICES" if hidden else "torch's build may not match the driver"
        found.append(
            DoctorFinding("tools", "warning", f"nvidia-smi is here, but torch sees no GPU; {why}")
        )
    return found
