"""Starts workers as often as a check needs them, all within the case's one time limit."""

import dataclasses
import time
from contextlib import ExitStack

from msgspec.structs import replace

from steplab.flows.check.inquiry import Inquiry
from steplab.flows.command import Workers
from steplab.launch.local import Team
from steplab.spec.case import Case
from steplab.spec.evidence import Subject


class Starter:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._began: float | None = None

    def inquiry(self, case: Case) -> Inquiry:
        return Inquiry(lambda: self._prepared(case), case.setup, self._workers.controls.allow)

    def _prepared(self, case: Case) -> tuple[Team, Subject]:
        workers = self._workers
        if workers.controls.timeout and self._began is not None:
            left = max(1, round(workers.controls.timeout - (time.monotonic() - self._began)))
            workers = dataclasses.replace(workers, controls=replace(workers.controls, timeout=left))
        team = workers.start(case)
        self._began = self._began or time.monotonic()
        with ExitStack() as on_failure:
            on_failure.callback(team.close)
            pickled = workers.objects.get(case.workload)
            subject = team.call("prepare", case, pickled, workers.controls)[0]
            on_failure.pop_all()
        return team, subject
