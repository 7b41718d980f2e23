"""Finds level shifts in a series of measurements."""

from steplab.history.detection.shifts import FEWEST, MIN_EFFECT, Shift, find_all_shifts, find_shifts

__all__ = ["FEWEST", "MIN_EFFECT", "Shift", "find_all_shifts", "find_shifts"]
