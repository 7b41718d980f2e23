"""PyTorch's per-model policy files: how they are read, and what they do to a case."""
