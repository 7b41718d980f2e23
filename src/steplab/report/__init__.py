"""Stored results as tables and files. Never imports torch."""
