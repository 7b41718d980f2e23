"""Turns cases as they were asked for into tasks: checked, resolved and each there once.

Bad input is refused here, before any case starts. A workload whose own code fails is not bad
input: its cases get that failure as their status, and the others run.
"""

import dataclasses
import hashlib
import os
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from steplab.launch.local import Launcher, Team
from steplab.spec import secrets
from steplab.spec.case import Case
from steplab.spec.controls import Controls
from steplab.spec.environment import Environment, Git, speed_variables
from steplab.spec.errors import CaseFailed, Disrupted, InputError, Unsupported
from steplab.spec.keys import at
from steplab.spec.matrix import Matrix
from steplab.spec.parity import Tolerance
from steplab.spec.policy.effects import Effects, accuracy_batch
from steplab.spec.policy.tolerance import tolerance_of
from steplab.spec.room import Room
from steplab.spec.standing import Standing
from steplab.zoo import catalogue

_SURVEY = "steplab.jobs.survey"
_TRIES = 3
UNBUILT = "this model of PyTorch's suites is not built in steplab's zoo"


@dataclass(frozen=True)
class Task:
    key: str
    """Names the task within a run, so that a resumed run knows it again."""
    request: Case
    case: Case
    """The request with every setup key resolved."""
    baseline: Case | None
    environment: Environment
    failure: CaseFailed | None
    """Set when it is already known that the case cannot run."""
    tolerance: Tolerance
    """What PyTorch's harness would allow this model in this setup."""
    notes: list[str]
    """What a policy changed in the setup."""

    @property
    def cases(self) -> list[Case]:
        return [self.case, self.baseline] if self.baseline else [self.case]


class Aim(NamedTuple):
    """A case as it would be on the machine that it is about."""

    case: Case
    cores: int | None
    """Those of a node there. None if it is this machine."""


Aiming = Callable[[Case, Matrix, Controls], Aim]
"""Raises InputError, or Unsupported for keys that do not go together."""


class Planner:
    """Asks workers what only torch or the user's code can tell, once for each distinct question."""

    def __init__(
        self,
        launcher: Launcher,
        job: str,
        objects: Mapping[str, bytes],
        log: Path,
        controls: Controls,
        checking: bool = False,
        aim: Aiming | None = None,
        room: Room | None = None,
    ) -> None:
        self._aim, self._room = aim, room or Room()
        self.libraries: list[str] = []
        """What the workloads turned out to import that is slow to import."""
        self._launcher, self._job, self._objects, self._log = launcher, job, objects, log
        self._controls, self._checking = controls, checking
        self._answers: dict[bytes, Any] = {}
        self._team: tuple[dict[str, str], Team] | None = None
        self._open = ExitStack()
        self._git: Git | None = None

    def tasks(self, asked: Sequence[tuple[Case, Matrix]]) -> list[Task]:
        """Raises InputError."""
        self._check_names(asked)
        for case, matrix in asked:  # bad files are refused before torch is loaded
            self._aimed(case, matrix)
        self._warm_early(asked[0][0])
        self._git = git_state()
        resolved = {}
        with self._open:
            # By `env`, because each has a server of its own, which takes seconds to start.
            for index in sorted(range(len(asked)), key=lambda i: _env_order(asked, i)):
                resolved[index] = self._task(*asked[index])
            if len(asked) > 1:
                self._keep_imports()
        tasks = _distinct([resolved[index] for index in range(len(asked))], self._objects)
        if all(isinstance(task.failure, _Impossible) for task in tasks):
            raise InputError(str(tasks[0].failure))
        return tasks

    def warm(self, case: Case) -> None:
        """Has the server import what this case needs, so that no case pays for it twice."""
        warm_for(self._launcher, self._job, case, self._objects)

    def _warm_early(self, case: Case) -> None:
        """Until the device is known, a rule may yet skip the case, which then needs no imports."""
        if case.standing.rules:
            self._launcher.warm(_modules(self._job), case.setup.env)
        else:
            self.warm(case)

    def _check_names(self, asked: Sequence[tuple[Case, Matrix]]) -> None:
        places = {case.loads: m.place("workload") for case, m in asked if not case.standing.unbuilt}
        for case, matrix in asked:
            if "workload" in case.against:
                places[case.against["workload"]] = matrix.place("against")
        for name, place in places.items():
            if name not in self._objects:
                with at(place):
                    catalogue.check_name(name)

    def _task(self, request: Case, matrix: Matrix) -> Task:
        environment = self._environment(request)
        case, failure, notes = self._resolve(request, matrix)
        baseline = request.baseline()
        if baseline is not None:
            with at(matrix.place("against")):
                baseline, its_failure, its_notes = self._resolve(baseline, Matrix())
            notes += [f"the baseline: {note}" for note in its_notes if note not in notes]
            if its_failure and not failure:
                failure = its_failure.of_baseline()
        notes += _idle_keys(request, matrix)
        if not failure:
            notes += _idle_sharder(request, [case, baseline], matrix)
        tolerance = tolerance_of(request.standing, case.setup)
        return Task("", request, case, baseline, environment, failure, tolerance, notes)

    def _resolve(self, case: Case, matrix: Matrix) -> tuple[Case, CaseFailed | None, list[str]]:
        environment = self._environment(case)
        (case, cores), misfit = self._aimed(replace(case, setup=case.setup.tidy()), matrix)
        device = case.setup.device or environment.default_device
        effects = Effects(
            case.standing, replace(case.setup, device=device), checking=self._checking
        )
        own_batch, failure = self._survey(case, matrix, effects)
        failure = failure or misfit
        in_zoo = case.workload not in self._objects and case.loads in catalogue.entries()
        accuracy = accuracy_batch(case.standing.suite, case.size, own_batch)
        setup = effects.apply(own_batch, accuracy if self._checking and in_zoo else None)
        if not self._aim:
            setup, cores = self._room.fit(setup, environment.hardware)
        try:
            with at(matrix.place("global_batch")):
                setup = setup.resolve(
                    usual_batch=own_batch, device=device, cores=cores or environment.hardware.cores
                )
        except Unsupported as error:
            failure = failure or _Impossible("unsupported", str(error))
        if setup.dp > 1:
            setup = setup.with_sharder(self._has_sharders(case, loads=failure is None))
        loadable = case.workload not in self._objects and not case.standing.unbuilt
        sized = loadable and catalogue.has_sizes(case.loads)
        case = replace(case, setup=setup, size=case.size if sized else "full", standing=Standing())
        return case, failure, [] if failure and failure.status == "skipped" else effects.notes

    def _aimed(self, case: Case, matrix: Matrix) -> tuple[Aim, CaseFailed | None]:
        try:
            return self._aim(case, matrix, self._controls) if self._aim else Aim(case, None), None
        except Unsupported as error:
            return Aim(case, None), _Impossible("unsupported", str(error))

    def _survey(
        self, case: Case, matrix: Matrix, effects: Effects
    ) -> tuple[int, CaseFailed | None]:
        """The workload's own batch, and why the case cannot run. A skipped one is not loaded."""
        try:
            if rule := effects.skip():
                raise CaseFailed("skipped", f"{rule}{', under --fast' * (rule.key == 'slow')}")
            if case.standing.unbuilt and case.workload not in self._objects:
                raise CaseFailed("skipped", UNBUILT)
            with at(matrix.place("compile")):
                self._check_compiler(case)
            with at(matrix.place("workload")):
                return self._usual_batch(case), None
        except CaseFailed as failure:
            entry = catalogue.entries().get(case.loads)
            return (entry.arguments(case.size) if entry else {}).get("default_batch", 8), failure

    def _environment(self, case: Case) -> Environment:
        question = _question("environment", case.setup.env)
        if question not in self._answers:
            try:
                self._warm_early(case)
                (found,) = survey_machines(self._launcher, case.setup.env, 1)
            except CaseFailed as error:
                raise InputError(f"cannot start a worker: {error.reason}") from None
            if self._room.described:
                found = replace(found, hardware=self._room.described, described=True)
            self._answers[question] = replace(found, git=self._git)
        return self._answers[question]

    def _check_compiler(self, case: Case) -> None:
        setup = case.setup
        if setup.compile != "none":
            keys = (setup.compile, setup.compile_mode, setup.compile_options)
            self._ask(case, keys, "compiler", setup)

    def _usual_batch(self, case: Case) -> int:
        keys = (case.loads, case.arg, case.size)
        return self._ask(case, keys, "usual_batch", case, self._objects.get(case.workload))

    def _has_sharders(self, case: Case, loads: bool) -> bool:
        pickled = self._objects.get(case.workload)
        known = None if pickled else catalogue.has_sharders(case.loads)
        if known is None and loads:
            with suppress(CaseFailed):  # the case itself will then say what fails
                keys = (case.loads, case.arg, case.size)
                return self._ask(case, keys, "has_sharders", case, pickled)
        return bool(case.setup.sharder) if known is None else known

    def _ask(self, case: Case, keys: object, method: str, *arguments: object) -> Any:
        question = _question(method, case.setup.env, keys)
        if question not in self._answers:
            try:
                self._answers[question] = _undisturbed(lambda: self._call(case, method, *arguments))
            except CaseFailed as error:
                self._answers[question] = error
        answer = self._answers[question]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _call(self, case: Case, method: str, *arguments: object) -> Any:
        """One worker answers many questions. If it fails, a fresh one shows whose fault it was."""
        self.warm(case)
        if self._team is not None and self._team[0] == case.setup.env:
            with suppress(CaseFailed):
                return self._team[1].call(method, *arguments)[0]
        self._open.close()
        self._team = None
        team = self._open.enter_context(self._start(case))
        (answer,) = team.call(method, *arguments)
        self._team = case.setup.env, team
        return answer

    def _start(self, case: Case) -> Team:
        env, timeout = case.setup.env, self._controls.timeout
        return self._launcher.start(f"{_SURVEY}:Survey", env=env, log=self._log, timeout=timeout)

    def _keep_imports(self) -> None:
        """The user's file may import transformers, which the server can then do once for all."""
        if self._team is not None:
            env, team = self._team
            with suppress(CaseFailed):
                self.libraries = team.call("libraries")[0]
                self._launcher.warm(self.libraries, env)


def warm_for(
    launcher: Launcher, job: str, case: Case, objects: Mapping[str, bytes], more: Sequence[str] = ()
) -> None:
    own = [] if case.workload in objects else catalogue.modules_for(case.loads)
    launcher.warm([*_modules(job), *own, *more], case.setup.env)


def _modules(job: str) -> list[str]:
    return [_SURVEY, job.partition(":")[0], "torch._dynamo"]


def survey_machines(launcher: Launcher, env: Mapping[str, str], nodes: int) -> list[Environment]:
    """The first so many of the launcher's machines. Raises CaseFailed."""

    def ask() -> list[Environment]:
        with launcher.start(f"{_SURVEY}:Survey", ranks=nodes, nodes=nodes, env=env) as team:
            return team.call("environment", speed_variables({**os.environ, **env}))

    return _undisturbed(ask)


def _undisturbed(ask: Callable[[], Any]) -> Any:
    """A kill from outside is no answer. Taken for one, it would resolve the case wrongly."""
    for _ in range(_TRIES - 1):
        with suppress(Disrupted):
            return ask()
    return ask()


class _Impossible(CaseFailed):
    """Sizes that do not go together: one hole in a sweep, but bad input if there is no more."""


def _idle_keys(request: Case, matrix: Matrix) -> list[str]:
    """Keys that were given for a compiler or a pipeline, where neither side of any case has one."""
    setups = [case.setup for case in (request, request.baseline()) if case]
    idle = [
        {key for key, value in asdict(setup).items() if value != getattr(setup.tidy(), key)}
        for setup in setups
    ]
    if any(key in matrix.axes or key in request.against for key in ("compile", "pp")):
        return []
    keys = set().union(*idle) - {"sharder"}
    return [f"{key} has no effect without compile or pp" for key in sorted(keys)]


def _idle_sharder(request: Case, resolved: Sequence[Case | None], matrix: Matrix) -> list[str]:
    """In a matrix over `dp`, the cases on one replica are expected to have none."""
    if not request.setup.sharder or any(case and case.setup.sharder for case in resolved):
        return []
    if request.setup.dp > 1:
        return ["sharder has no effect on a workload that does not place tables"]
    return [] if "dp" in matrix.axes else ["sharder has no effect without dp"]


def _question(*parts: object) -> bytes:
    return msgspec.json.encode(parts, order="deterministic")


def _env_order(asked: Sequence[tuple[Case, Matrix]], index: int) -> tuple[bool, bytes]:
    env = asked[index][0].setup.env
    return env != asked[0][0].setup.env, _question(env)


def _distinct(tasks: list[Task], objects: Mapping[str, bytes]) -> list[Task]:
    """Each task once, with its key. A secret is no part of the key, which is stored."""
    keyed: dict[bytes, Task] = {}
    twins: Counter[bytes] = Counter()
    for task in tasks:
        identity = task.case.identity() + (task.baseline.identity() if task.baseline else b"")
        if identity in keyed:
            continue
        public = secrets.public(task.case).identity()
        twins[public] += 1
        content = public + str(twins[public]).encode() + objects.get(task.case.workload, b"")
        key = hashlib.sha256(content).hexdigest()[:24]
        keyed[identity] = dataclasses.replace(task, key=key)
    return list(keyed.values())


def git_state(folder: Path | None = None) -> Git | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(
            command, cwd=folder, capture_output=True, timeout=20, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = lines[0].split()[-1].decode()
    dirty = any(not line.startswith(b"#") for line in lines)
    return None if commit == "(initial)" else Git(commit=commit, dirty=dirty)
