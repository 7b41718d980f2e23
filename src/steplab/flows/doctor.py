"""What the machines offer, what will disturb timings there, and whether ranks can meet."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from steplab.flows.survey import survey_machines
from steplab.launch import slurm
from steplab.launch.local import Launcher
from steplab.report.numbers import duration
from steplab.spec.diagnosis import LARGE_BYTES, Diagnosis, Finding
from steplab.spec.environment import Environment
from steplab.spec.errors import CaseFailed, InputError
from steplab.spec.slurm import SlurmOptions

_MODULE = "steplab.jobs.doctor.job"
_JOB = f"{_MODULE}:Doctor"


def diagnose(launcher: Launcher, timeout: float) -> Diagnosis:
    launcher.warm([_MODULE, "steplab.jobs.survey"])
    nodes = launcher.machines
    try:
        machines = survey_machines(launcher, {}, nodes, timeout)
        with launcher.start(_JOB, ranks=nodes, nodes=nodes, timeout=timeout) as team:
            examined = team.call("examine")
    except CaseFailed as failure:
        return Diagnosis([], [Finding("workers", "failure", failure.reason)])
    findings = [
        replace(finding, host=machine.host)
        for machine, own in zip(machines, examined, strict=True)
        for finding in own
    ]
    if any(machine.versions != machines[0].versions for machine in machines):
        findings.append(Finding("tools", "warning", "the machines' packages differ in version"))
    return Diagnosis(machines, [*findings, *_links(launcher, machines, timeout), *_slurm()])


def _links(
    launcher: Launcher, machines: Sequence[Environment], timeout: float
) -> Iterator[Finding]:
    gpus = min(len(machine.hardware.gpus) for machine in machines) * len(machines)
    yield _reach(launcher, "cpu", max(2, len(machines)), timeout)
    if gpus > 1:
        yield _reach(launcher, "cuda", gpus, timeout)


def _reach(launcher: Launcher, device: str, ranks: int, timeout: float) -> Finding:
    nodes = launcher.machines
    who = f"{ranks} {device} ranks" + f" on {nodes} machines" * (nodes > 1)
    try:
        with launcher.start(_JOB, ranks=ranks, nodes=nodes, timeout=timeout) as team:
            backend, small, large = team.call("reach", device)[0]
    except CaseFailed as failure:
        variable = "NCCL_SOCKET_IFNAME" if device == "cuda" else "GLOO_SOCKET_IFNAME"
        advice = f"; check the firewall, and {variable}" * (nodes > 1)
        return Finding("ranks", "failure", f"{who} cannot meet: {failure.reason}{advice}")
    times = f"{duration(small)} for one number and "
    times += f"{duration(large)} for {LARGE_BYTES / 1e6:g} MB"
    return Finding(
        "ranks", "ok", f"{who} reach each other by {backend}; an all-reduce takes {times}"
    )


def _slurm() -> Iterator[Finding]:
    if not slurm.is_installed():
        return
    try:
        where = slurm.partition(SlurmOptions())
    except InputError as error:
        yield Finding("slurm", "warning", str(error))
        return
    each = f"{where.node.cpus} CPUs and {len(where.node.gpus)} GPUs"
    yield Finding(
        "slurm", "ok", f"partition {where.name} has {where.nodes} nodes, with {each} each"
    )
