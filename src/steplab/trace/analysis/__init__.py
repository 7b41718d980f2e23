"""Works out where the time goes in profiler traces. `run.py` is the entry point.

For one rank, `work.py` ties each kernel to its operator, `communication.py` says which kernels
communicate, and `idle.py` explains the gaps. Across ranks, `matching.py` pairs the collectives that
`calls.py` found, and `across.py` says who waited for whom. `findings.py` writes the conclusions.
"""

from steplab.trace.analysis.diff import diff, digest
from steplab.trace.analysis.run import analyse

__all__ = ["analyse", "diff", "digest"]
