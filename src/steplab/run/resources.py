"""The machines available to a run, and how a case's ranks are placed on them."""

from dataclasses import dataclass

from msgspec.structs import replace

from steplab.core.environment import Hardware
from steplab.core.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Resources:
    """By default this machine, with one case at a time."""

    machines: int = 1
    described: Hardware | None = None
    """The hardware of one machine, if cases run elsewhere than here, as on Slurm."""
    cpu_ranks: int | None = None
    """How many CPU ranks go on one machine. Default: as many as it has cores for."""
    parallel_cases: int = 1
    """Cases that run at once on one machine."""

    def fit(self, setup: Setup, hardware: Hardware) -> tuple[Setup, int]:
        """Returns the setup with `nodes` set, and the cores its ranks share on each machine."""
        gpus = len(hardware.gpus) if (setup.device or "cuda") == "cuda" else 0
        holds = gpus or self.cpu_ranks or max(1, hardware.cpus // (setup.threads or 1))
        fewest = min(-(-setup.ranks // holds), self.machines)
        setup = replace(setup, nodes=min(setup.nodes or fewest, setup.ranks))
        if gpus and (self.described or self.parallel_cases > 1):  # other cases have the other GPUs
            return setup, max(1, hardware.cores * min(setup.ranks_per_node, gpus) // gpus)
        return setup, max(1, hardware.cores // self.parallel_cases)


def shortage(setup: Setup, hardware: Hardware) -> str | None:
    """A message if a machine has too few GPUs or cores to give each rank its own, else None."""
    ranks = setup.ranks_per_node
    if setup.device == "cuda" and ranks > len(hardware.gpus):
        wanted, kind, there = ranks, "GPUs", len(hardware.gpus)
    elif ranks * (setup.threads or 1) > hardware.cpus:
        wanted, kind, there = ranks * (setup.threads or 1), "cores", hardware.cpus
    else:
        return None
    if setup.machines == 1:
        return f"needs {wanted} {kind}; this machine has {there}"
    return f"needs {wanted} {kind} on each of {setup.machines} machines; one has {there}"
