"""Counts a model's useful FLOPs: matrix products, convolutions, attention and recurrent layers.

torch's `FlopCounterMode` also counts work whose result is thrown away, or that is recomputed, which
would inflate utilisation. Here `formulas` gives each operator's full count, and `attention` and
`experts` subtract what a mask or a router discards. A `FlopTally` adds it up, for a real step
(`live`) or a recorded one. Under a layout, `copies` and `running` keep the ranks' sum equal to the
unsplit model's count.
"""

from steplab.train.flops.formulas import operator_flops
from steplab.train.flops.live import count_flops, tally_of
from steplab.train.flops.tally import FlopTally

__all__ = ["FlopTally", "count_flops", "operator_flops", "tally_of"]
