"""Splits any model into a pipeline, with no change to it.

`capture` records one real pass as a graph of torch calls; `cuts` finds where that may be cut;
`planning` measures the pieces and chooses; `runner` runs the stages on torch's own runtime.
"""
