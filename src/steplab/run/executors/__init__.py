"""Where a run's cases are run: here in turn, here in parallel, or on Slurm."""
