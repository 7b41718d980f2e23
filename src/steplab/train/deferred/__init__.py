"""Builds a model with only a few of its large tensors in memory at a time.

The model's own code runs once, on real values, so it draws the same random numbers and takes the
same branches as in one process. `recorder.py` notes the operators that write each large tensor, and
frees the tensors that were not used lately. `replay.py` computes one again when it is needed.
`weights.py` puts placeholders in the model, and fills each rank's shards once it has been split.
"""
