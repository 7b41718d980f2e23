"""The built-in workloads, and the code that loads any workload by its name."""
