"""Ready-made workloads, and the loader of named ones."""
