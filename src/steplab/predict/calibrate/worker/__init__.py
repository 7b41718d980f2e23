"""The worker's side of a calibration. `main.py` has the methods that the coordinator calls."""
