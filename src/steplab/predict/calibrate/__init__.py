"""Measures this machine into a hardware profile, and keeps it where `predict` looks."""
