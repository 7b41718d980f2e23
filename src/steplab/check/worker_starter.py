"""Starts a check's workers. They may be started several times, and all starts share one timeout."""

import dataclasses
import time
from contextlib import ExitStack

from msgspec.structs import replace

from steplab.check.measurements import ModelFacts
from steplab.check.trials import TrialRunner
from steplab.core.case import Case
from steplab.run.command import TaskWorkers
from steplab.run.processes.launcher import WorkerGroup


class WorkerStarter:
    def __init__(self, workers: TaskWorkers) -> None:
        self._workers = workers
        self._began: float | None = None

    def trial_runner(self, case: Case) -> TrialRunner:
        return TrialRunner(lambda: self._prepared(case), case.setup, self._workers.controls.allow)

    def _prepared(self, case: Case) -> tuple[WorkerGroup, ModelFacts]:
        workers = self._workers
        if workers.controls.timeout and self._began is not None:
            left = max(1, round(workers.controls.timeout - (time.monotonic() - self._began)))
            workers = dataclasses.replace(workers, controls=replace(workers.controls, timeout=left))
        worker_group = workers.start(case)
        self._began = self._began or time.monotonic()
        with ExitStack() as on_failure:
            on_failure.callback(worker_group.close)
            pickled = workers.objects.get(case.workload)
            model_facts = worker_group.call("prepare", case, pickled, workers.controls)[0]
            on_failure.pop_all()
        return worker_group, model_facts
