"""`check --expect`: PyTorch's expected-accuracy files."""
