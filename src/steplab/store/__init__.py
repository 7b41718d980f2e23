"""Runs and results in SQLite, with their logs beside them. Never imports torch."""

DEFAULT_FOLDER = "steplab-results"


def file_stem(key: str) -> str:
    """The prefix of the names of a case's logs and traces, in its run's folder."""
    return key[:12]
