"""Runs and results in SQLite, with their logs beside them. Never imports torch."""

DEFAULT_FOLDER = "steplab-results"


def file_stem(key: str) -> str:
    """How the names of a case's logs and traces begin, in its run's folder."""
    return key[:12]
