"""The released place of these names, which now belong to `steplab.predict.recording`."""

from steplab.predict.recording import Recorder, record, record_ranks

__all__ = ["Recorder", "record", "record_ranks"]
