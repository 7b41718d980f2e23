"""Simulates one training step, from a recording and a profile's costs.

`cost_table.py` gives each recorded call its host and device time. `replicas.py`, `sharded.py` and
`pipelined.py` list what each rank does, as the Trainer would run it (a `Program`). `timeline.py`
runs those programs on the event simulator. Replicas that do the same work are simulated once.
"""

from steplab.predict.step.simulator import StepSimulator, simulate_step

__all__ = ["StepSimulator", "simulate_step"]
