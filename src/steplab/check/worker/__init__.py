"""Runs a setup and a plain reference on the same weights and data, and measures the distance."""
