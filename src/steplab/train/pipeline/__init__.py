"""Splits any model into pipeline stages, with no change to the model.

`capture` records one real forward pass as a graph of torch calls. `cuts` finds where that graph may
be cut. `planning` times the parts, and has `sim/planner.py` choose the cuts and the schedule.
`runner` runs the stages on `torch.distributed.pipelining`.

Code that a graph cannot hold, such as a branch on a tensor, is a *graph break*. It runs eagerly, as
ordinary Python, either inside an *eager module* (the smallest module around it, which is then never
split) or in the *tail* (all the rest of the loss function, which the last stage runs).
"""
