"""Reads profiler files into NumPy columns, and repairs damaged ones where it can.

`folders.py` finds the files, and `file.py` reads one: `source.py` unpacks it, `document.py` decodes
its JSON in chunks, and `columns.py` gathers the events. For invalid JSON, `recovery.py` splits a
chunk into events, `repair.py` mends each, and `damage.py` reports what was lost.
"""

from steplab.trace.reading.file import read_trace
from steplab.trace.reading.folders import read_traces

__all__ = ["read_trace", "read_traces"]
