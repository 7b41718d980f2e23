"""Keeps a released import path working. These names live in `steplab.predict.recording`."""

from steplab.predict.recording import Recorder, record, record_ranks

__all__ = ["Recorder", "record", "record_ranks"]
