"""Records a training step's operators without running them, as a CPU or a GPU would run them."""

from steplab.predict.recording.recorder import Recorder, record, record_ranks

__all__ = ["Recorder", "record", "record_ranks"]
