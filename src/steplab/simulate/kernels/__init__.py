"""The time of each operator on the device of a hardware profile.

`work.py` breaks an operator into kernels. `matmul.py`, `convolution.py`, `attention.py` and
`memory.py` each model one family of them, and `fitting.py` fits those models to timings.
"""

from steplab.simulate.kernels.costs import Cost, Costs, signature

__all__ = ["Cost", "Costs", "signature"]
