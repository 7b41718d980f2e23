"""Finds level shifts in a series of measurements."""

from steplab.history.detection.shifts import MIN_EFFECT, Shift, find_all_shifts, find_shifts

__all__ = ["MIN_EFFECT", "Shift", "find_all_shifts", "find_shifts"]
