"""Measures the machine that a worker runs on: `job.py` has the questions that it answers."""
