"""Runs cases: from flags and sweep files to tasks, executors and worker processes.

`cases/` and `policy/` decide what to run, `executors/` where, and `processes/` starts and stops the
workers. The coordinator is the process that the user started; it never imports torch.
"""
