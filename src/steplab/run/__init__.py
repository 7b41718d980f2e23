"""Runs cases: from flags and sweep files to tasks, executors and worker processes."""
