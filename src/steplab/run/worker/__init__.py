"""What the workers of every command share: loading a workload, and feeding it batches."""
