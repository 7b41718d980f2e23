"""Finds the change points in a series: steps (sudden shifts of level) and drifts (gradual ones).

The entry points are `shifts.py` for steps alone, and `drifts.py` for both.

Stock change-point detection assumes independent noise around flat levels, and so reports the
autocorrelation, spikes and slow drift of benchmark timings as steps. This detector models all
three. docs/changes.md has the method, and compares its accuracy with Apache Otava's.
"""

from steplab.track.changes.detection.drifts import Drift, find_changes
from steplab.track.changes.detection.shifts import MIN_EFFECT, MIN_SERIES_LENGTH, Shift, find_shifts

__all__ = ["MIN_EFFECT", "MIN_SERIES_LENGTH", "Drift", "Shift", "find_changes", "find_shifts"]
