"""Records a case's step for the predictor. Nothing of the model is allocated or run."""

from msgspec.structs import replace

from steplab.core.case import Case
from steplab.core.workload import Workload
from steplab.predict.recorded_step import Recording
from steplab.predict.recording.recorder import (
    Recorder,
    ranks_that_differ,
    record_each,
    recorded_setup,
    without_weights,
)
from steplab.run.worker.loading import workload_of


class PredictWorker:
    """Runs in one process. It keeps the last model, so other batch sizes are quick to record."""

    def __init__(self) -> None:
        self._loaded: tuple[object, Workload] | None = None
        self._built: tuple[object, list[Recorder]] | None = None

    def record(self, case: Case, pickled: bytes | None, target: str) -> list[Recording]:
        """One recording for all ranks, or one for each where the workload shards itself."""
        workload = self._workload(case, pickled)
        key = (recorded_setup(workload, case.setup), target)
        if self._built is None or self._built[0] != key:
            ranks = range(ranks_that_differ(workload, case.setup))
            self._built = key, [Recorder(workload, case.setup, target, rank) for rank in ranks]
        return record_each(self._built[1], case.setup.batch)

    def _workload(self, case: Case, pickled: bytes | None) -> Workload:
        key = (case.loads, case.arg, case.size, case.setup.seed, pickled)
        if self._loaded is None or self._loaded[0] != key:
            plain = replace(case, arg=without_weights(case.loads, case.arg))
            self._loaded, self._built = (key, workload_of(plain, pickled)), None
        return self._loaded[1]
