"""Turns profiler files, however damaged, into columns."""

from steplab.trace.reading.file import read_trace
from steplab.trace.reading.folders import read_traces

__all__ = ["read_trace", "read_traces"]
