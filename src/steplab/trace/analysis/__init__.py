"""Where the time goes in profiler traces."""

from steplab.trace.analysis.diff import diff, digest
from steplab.trace.analysis.run import analyse

__all__ = ["analyse", "diff", "digest"]
