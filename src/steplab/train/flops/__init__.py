"""Counts a model's useful arithmetic: matrix products, convolutions, attention, recurrent layers.

`formulas` gives what an operator computes. `attention` and `experts` take off what a mask or a
router throws away. A `FlopTally` adds it up, for a real step (`live`) or for a recorded one.
"""

from steplab.train.flops.formulas import operator_flops
from steplab.train.flops.live import count_flops, tally_of
from steplab.train.flops.tally import FlopTally

__all__ = ["FlopTally", "count_flops", "operator_flops", "tally_of"]
