"""Wraps Slurm's commands. submitit submits the jobs.

Jobs are followed with squeue and not through submitit, which uses sacct and so needs accounting.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from steplab.core.environment import Gpu, Hardware
from steplab.core.errors import InputError, unknown
from steplab.core.slurm_options import RESERVED, SlurmOptions, minutes

_ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"),
}
_PERMANENT_REASONS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit)|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin\w+"
    # Per-user limits are left out: they lift as jobs end.
    r"|(Assoc|QOS)Max\w+Per(Job|Node)(Limit)?"
)
# The variables of sbatch that are not named after their options.
_VARIABLES = {
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE",
    "no-requeue": "REQUEUE",
    "array": "ARRAY_INX",
}
_GPUS = re.compile(r"\bgpu:(?:([^:,(]+):)?(\d+)")
_DEFAULT_MINUTES = 240
_COMMAND_TIMEOUT_S = 60


class SlurmUnreachable(InputError):
    """One of Slurm's commands failed. Its controller may only be restarting."""


class Partition(NamedTuple):
    name: str
    nodes: int
    node: Hardware
    """The resources that every one of its nodes has."""
    minutes: int
    """The time limit of our jobs."""


class JobResources(NamedTuple):
    """What a job asks for."""

    nodes: int
    cpus: int
    """On each node, as are the GPUs."""
    gpus: int


class SlurmJob(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def cannot_start(self) -> bool:
        """Whether it waits for something that only an administrator could change."""
        return self.state == "PENDING" and bool(_PERMANENT_REASONS.fullmatch(self.reason))


def is_installed() -> bool:
    return all(map(shutil.which, ("sbatch", "srun", "squeue", "sinfo")))


def partition(options: SlurmOptions) -> Partition:
    """Describes the partition that the options choose, from sinfo. Raises InputError."""
    if not is_installed():
        raise SlurmUnreachable("--launcher slurm needs Slurm's commands, and sbatch is not on PATH")
    listing = _run("sinfo", "--noheader", "--all", "--Node", "--format=%P|%l|%c|%Z|%m|%G|%N|%f")
    rows = [line.strip().split("|", 7) for line in listing.splitlines()]
    default = next((row[0] for row in rows if row[0].endswith("*")), "")
    name = options.partition or os.environ.get("SBATCH_PARTITION") or default.rstrip("*")
    known = sorted({row[0].rstrip("*") for row in rows})
    for part in name.split(","):
        if part not in known:
            raise unknown("partition", part, known)
    own = [row for row in rows if row[0].rstrip("*") in name.split(",")]
    own = [row for row in own if _has_features(row[7], options.constraint)]
    if not own:
        raise InputError(f"no node of partition {name} has the features {options.constraint}")
    limits = [minutes(row[1]) for row in own if row[1][0].isdigit()]
    if options.time and len(limits) == len(own) and options.time > max(limits):
        raise InputError(f"partition {name} allows {max(limits)} minutes, not {options.time}")
    limit = options.time or min([_DEFAULT_MINUTES, *limits])
    own = [row for row in own if _GPUS.search(row[5])] or own
    return Partition(name, len({row[6] for row in own}), _smallest_node(name, own, options), limit)


def _has_features(features: str, constraint: str | None) -> bool:
    """Applies only a plain `a&b` constraint. Any other kind is left for Slurm to apply."""
    wanted = re.split("[&,]", constraint or "")
    plain = all(re.fullmatch(r"[\w.-]+", each) for each in wanted)
    return not plain or set(wanted) <= set(features.split(","))


def _smallest_node(name: str, rows: Sequence[Sequence[str]], options: SlurmOptions) -> Hardware:
    cpus, threads, memory = (min(int(row[at].rstrip("+")) for row in rows) for at in (2, 3, 4))
    cpus = options.cpus_per_node or cpus
    found = min(
        ([m for m in _GPUS.finditer(row[5]) for _ in range(int(m[2]))] for row in rows), key=len
    )
    count = len(found) if options.gpus_per_node is None else options.gpus_per_node
    gpu = Gpu(name=(found and found[0][1]) or "GPU", memory_mb=0, capability="")
    return Hardware(
        cpu=f"Slurm partition {name}",
        cores=max(1, cpus // threads),
        cpus=cpus,
        memory_mb=round(memory * 2**20 / 1e6),
        gpus=[gpu] * count,
    )


def submit(
    name: str,
    folder: Path,
    resources: JobResources,
    chosen: Partition,
    options: SlurmOptions,
    work: Callable[[], None],
) -> str:
    """Submits a job in which one process on each node calls `work`, and returns its id. Raises
    SlurmUnreachable."""
    try:
        import submitit
    except ImportError:
        raise InputError('--launcher slurm needs submitit: pip install ".[slurm]"') from None
    executor = submitit.SlurmExecutor(folder)
    parameters = _parameters(resources, chosen, options)
    executor.update_parameters(job_name=name, **parameters)
    try:
        with _without([*_own_job_variables(), *_overriding_variables(parameters)]):
            return str(executor.submit(work).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise SlurmUnreachable(f"Slurm refused a job: {_last_errors(str(error))}") from None


def _parameters(
    resources: JobResources, chosen: Partition, options: SlurmOptions
) -> dict[str, Any]:
    named = {key: getattr(options, key) for key in ("account", "qos", "constraint", "mem")}
    # A failing `setup` line must end the job, or the job would measure the wrong software.
    setup = ["set -e", *options.setup, "set +e"]
    return named | {
        "partition": chosen.name,
        "time": chosen.minutes,
        "nodes": resources.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": resources.cpus,
        "gres": f"gpu:{resources.gpus}" if resources.gpus else None,
        "exclusive": options.exclusive or None,
        "setup": setup,
        "wckey": None,
        "stderr_to_stdout": True,
        # submitit's time-limit warning, SIGUSR2, would kill the ranks. They ignore SIGURG.
        "additional_parameters": {"no-requeue": True, "signal": "URG@0", **options.options},
        # Since Slurm 22.05 srun does not inherit the CPUs of a task from sbatch.
        "srun_args": [f"--cpus-per-task={resources.cpus}", "--kill-on-bad-exit=1"],
    }


def _own_job_variables() -> list[str]:
    """Variables to unset if the coordinator is itself a job, so new jobs do not inherit them."""
    ours = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_") if "SLURM_JOB_ID" in os.environ else ()
    return [name for name in os.environ if name.startswith(ours) and name != "SLURM_CONF"]


def _overriding_variables(parameters: dict[str, Any]) -> list[str]:
    """The SBATCH_* variables to unset, because they would override the script's options."""
    given = [name for name, value in parameters.items() if value is not None]
    names = {*given, *parameters["additional_parameters"], *RESERVED}
    return [f"SBATCH_{_VARIABLES.get(name, name.upper().replace('-', '_'))}" for name in names]


@contextmanager
def _without(variables: Sequence[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def jobs(name: str) -> dict[str, SlurmJob]:
    """This user's jobs of that name. Slurm forgets one some minutes after its end."""
    fields = ("--noheader", "--all", "--states=all", "--format=%i|%T|%r")
    listing = _run("squeue", *fields, f"--name={name}", f"--user={os.getuid()}")
    found = (SlurmJob(*line.split("|", 2)) for line in listing.splitlines())
    return {job.id: job for job in found}


def cancel(name: str, *ids: str) -> None:
    """Cancels this user's jobs of that name: those with these ids, or else all of them."""
    _run("scancel", "--quiet", f"--name={name}", f"--user={os.getuid()}", *ids)


def _run(*command: str) -> str:
    # These variables would filter or reformat the answer.
    own = ("SQUEUE_", "SINFO_", "SCANCEL_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    try:
        done = subprocess.run(
            command,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmUnreachable(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SlurmUnreachable(f"{command[0]} failed: {_last_errors(done.stderr)}")
    return done.stdout


def _last_errors(text: str) -> str:
    lines = [line.rpartition("error: ")[2].strip() for line in text.splitlines() if line.strip()]
    return "; ".join(lines[-2:]) or "it gave no reason"
