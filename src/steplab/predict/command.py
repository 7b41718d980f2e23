"""The `predict` command: predicts each case, and with --validate also measures it."""

from collections.abc import Callable

from steplab.predict.predictor import JOB, Predictor
from steplab.predict.result import PredictResult
from steplab.predict.validate import validate
from steplab.run.command import CaseCommandSpec, TaskWorkers
from steplab.run.tasks import Task


def predict_command(notice: Callable[[str], None]) -> CaseCommandSpec:
    """The command for one run. Its cases share one Predictor, and so share recordings."""
    predictor = Predictor(notice)

    def perform(task: Task, workers: TaskWorkers) -> PredictResult:
        result = predictor.predict(task.case, workers)
        if workers.controls.validate:
            validate(result, task, predictor, workers)
        return result

    return CaseCommandSpec(
        "predict", JOB, perform, needs_own_cores=False, targeting=predictor.apply_hardware
    )
