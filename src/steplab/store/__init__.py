"""Runs and results in SQLite, with their logs beside them. Never imports torch."""

DEFAULT_FOLDER = "steplab-results"
