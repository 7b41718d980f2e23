"""The parts of context parallelism, which splits each sample's positions over ranks.

An activation is a `SplitTensor`: it shows the whole sequence's shape, and holds this rank's
positions. Everything else, such as labels, masks and rotary tables, stays whole on every rank, and
is sliced where it meets a split tensor. The model's code therefore needs no change. Each torch call
on a split tensor needs a rule in `rules/`, and is refused without one. torch's own
`context_parallel` has no rule for a CPU's attention, and leaves positions and labels to the script.

Every rank returns the whole loss, and the Trainer averages the gradients. So the gradient of a
whole tensor is right on average over the ranks, and that of a split one is `cp` times too large.
"""
