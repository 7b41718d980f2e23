"""What `predict` does to one task."""

from collections.abc import Callable

from steplab.flows.predict.predictor import JOB, Predictor
from steplab.flows.sweep import Command


def predict_command(notice: Callable[[str], None]) -> Command:
    """For one run, whose cases share recordings."""
    predictor = Predictor(notice)
    return Command(
        "predict",
        JOB,
        lambda task, workers: predictor.predict(task.case, workers),
        needs_own_cores=False,
        aim=predictor.aim,
    )
