"""The time of each operator on the device of a hardware profile.

`work.py` breaks an operator into kernels. `matmul.py`, `convolution.py`, `attention.py` and
`memory.py` each model one family of them, and `fitting.py` fits those models to timings.
`error_range` gives the range that a prediction quotes.
"""

from steplab.predict.kernels.costs import HardwareCosts, KernelCost, signature
from steplab.predict.kernels.errors import error_range

__all__ = ["HardwareCosts", "KernelCost", "error_range", "signature"]
