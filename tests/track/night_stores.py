"""Stores of made-up nights, which go through the real re-measuring without any worker."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from steplab.core.environment import Environment, Git, Hardware
from steplab.core.setup import Setup
from steplab.run.cases.night_options import NightOptions
from steplab.store.nights import NightInfo
from steplab.store.store import Store
from steplab.trace.profile.result import ProfileResult
from steplab.trace.result import TraceDigest
from steplab.track.history.changes import changes
from steplab.track.history.series import load_history
from steplab.track.nightly.outcome import conclude
from steplab.track.nightly.result import NightlyResult
from steplab.track.nightly.retest import retest

OPERATORS = {"aten::mm": 5.0, "aten::tanh": 2.0, "aten::add": 1.5, "aten::sum": 1.0, "aten::t": 0.5}
FIRST = datetime(2026, 1, 1, 2, tzinfo=UTC)


def place(commit=None, cpu="Some CPU", host="a", memory_mb=16_000, **versions):
    return Environment(
        host=host,
        platform="Linux",
        hardware=Hardware(cpu=cpu, cores=2, cpus=2, memory_mb=memory_mb),
        versions=versions,
        flags={},
        git=commit and Git(commit=commit, dirty=False),
    )


def result(workload="net", status="ok", setup=None, operators=None, **figures):
    case = {"workload": workload, "setup": setup or Setup(compile="inductor", batch=8)}
    if operators:
        times = {name: ms * 1000 for name, ms in operators.items()}
        digest = TraceDigest(
            step_us=sum(times.values()),
            steps=3,
            cpu_only=True,
            idle_us={},
            operators_us=times,
            kernels_us={},
            phases_us={},
        )
        figures["profile"] = ProfileResult(**case, status="ok", digest=digest)
        figures.setdefault("step_ms", sum(operators.values()))
    figures.setdefault("checked", status == "ok")
    return NightlyResult(**case, status=status, **figures)


class Nights:
    def __init__(self, folder):
        self.store = Store(folder / "steplab-results", create=True)
        self.runs, self.measured = [], 0

    def add(self, *results, environment=None, command="nightly", **info):
        started = FIRST + timedelta(days=len(self.runs))
        night = NightInfo(**info) if command == "nightly" else None
        run = self.store.add_run(
            results, environment or place(), started, command=command, night=night
        )
        self.runs.append(run)
        return run

    def series(self, values, field="step_ms", **keys):
        for value in values:
            self.add(result(**{field: value}), **keys)

    def night(self, *cases, environment=None):
        """Each case is a function that measures it anew."""
        environment = environment or place()
        run = self.add(*(case() for case in cases), environment=environment)
        tasks = [SimpleNamespace(key=str(n), environment=environment) for n in range(len(cases))]

        def measure(task, _):
            self.measured += 1
            return cases[int(task.key)]()

        retest(self.store, run, tasks, measure, 0.01, lambda _: None)
        return conclude(self.store, run, NightOptions(report=False), print)

    def history(self):
        return load_history(self.store)

    def changes(self, **keys):
        return changes(self.store, self.history(), **keys)

    def change_kinds(self):
        return [(change.kind, change.metric, change.index) for change in self.changes()]
