"""Measures this machine, and saves the result as the hardware profile that `predict` uses."""
