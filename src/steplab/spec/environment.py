"""Where a result was measured."""

import msgspec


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

    @property
    def default_device(self) -> str:
        return "cuda" if self.hardware.gpus else "cpu"
