"""Finds level shifts and drifts in a series of measurements."""

from steplab.track.changes.detection.drifts import Drift, find_changes
from steplab.track.changes.detection.shifts import FEWEST, MIN_EFFECT, Shift, find_shifts

__all__ = ["FEWEST", "MIN_EFFECT", "Drift", "Shift", "find_changes", "find_shifts"]
