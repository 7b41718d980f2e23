"""What `predict` does to one task."""

from collections.abc import Callable

from steplab.flows.command import Command, Workers
from steplab.flows.predict.predictor import JOB, Predictor
from steplab.flows.predict.validate import validate
from steplab.flows.tasks import Task
from steplab.spec.results import PredictResult


def predict_command(notice: Callable[[str], None]) -> Command:
    """For one run, whose cases share recordings."""
    predictor = Predictor(notice)

    def perform(task: Task, workers: Workers) -> PredictResult:
        result = predictor.predict(task.case, workers)
        if workers.controls.validate:
            validate(result, task, predictor, workers)
        return result

    return Command("predict", JOB, perform, needs_own_cores=False, aim=predictor.aim)
