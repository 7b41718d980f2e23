"""Where a result was measured."""

from collections.abc import Mapping

import msgspec

# Only these are recorded, so that a variable we have never heard of cannot leak a secret.
_SPEED_VARIABLES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_"),
    *("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "THP_", "PYTHONMALLOC"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NCCL_", "GLOO_", "NVIDIA_TF32", "HIP_", "ROCR_", "MIOPEN_"),
    *("TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "PYTORCH_", "TRITON_"),
)


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    memory_mb: float
    capability: str


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    cpu: str
    cores: int
    """Physical cores that the run was allowed to use."""
    cpus: int
    """Logical ones."""
    memory_mb: float
    gpus: list[Gpu] = []


class Host(msgspec.Struct, frozen=True):
    """One of the machines that a case ran on, with the devices that it could use there."""

    name: str
    hardware: Hardware


class Git(msgspec.Struct, frozen=True, kw_only=True):
    """The repository that the run was started in. Its address is left out: it may hold a token."""

    commit: str
    dirty: bool


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    host: str
    platform: str
    hardware: Hardware
    versions: dict[str, str]
    flags: dict[str, str]
    """Environment variables and settings of torch and of the kernel that affect speed."""
    git: Git | None = None
    described: bool = False
    """Whether `hardware` is Slurm's description of a node, not read from the node itself."""

    @property
    def default_device(self) -> str:
        return "cuda" if self.hardware.gpus else "cpu"


def speed_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(variables.items())
        if name.startswith(_SPEED_VARIABLES)
        if not name.endswith("_NUM_THREADS")  # the setup's `threads` replaces these
    }
