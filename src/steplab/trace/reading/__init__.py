"""Reads profiler files into NumPy columns, and repairs damaged ones where it can."""

from steplab.trace.reading.file import read_trace
from steplab.trace.reading.folders import read_traces

__all__ = ["read_trace", "read_traces"]
