"""One training step on the event simulator, from a recording and a profile's costs.

`prices.py` turns recorded calls into tapes of host and device times. `replicas.py`, `sharded.py`
and `pipelined.py` write each rank's program as the Trainer would run it, and `timeline.py` plays
the programs. Replicas that do the same work are simulated once.
"""

from steplab.predict.step.simulator import StepSimulator, simulate_step

__all__ = ["StepSimulator", "simulate_step"]
