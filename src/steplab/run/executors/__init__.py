"""Executors decide where cases run: here one at a time, here in parallel, or on Slurm."""
