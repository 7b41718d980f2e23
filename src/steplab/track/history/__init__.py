"""Reads the store as series over time, and finds their changes and each night's summary."""
