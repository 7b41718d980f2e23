"""Records the operators that a CPU or a GPU would run in a training step, without running them.

`recorder.py` is the entry point. `operator_log.py` intercepts each operator, `fake_execution.py`
produces its result, and `structure.py` finds its place in the model.
"""

from steplab.predict.recording.recorder import Recorder, record, record_ranks

__all__ = ["Recorder", "record", "record_ranks"]
