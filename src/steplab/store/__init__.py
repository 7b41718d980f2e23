"""Runs and results in SQLite, with their logs beside them. Never imports torch.

`store.py` is the entry point, and `schema.py` has the tables. `series.py` and `points.py` keep the
figures that histories read. `loaded_files.py` and `sources.py` record the code that a case ran.
"""

DEFAULT_FOLDER = "steplab-results"


def file_stem(key: str) -> str:
    """The prefix of the names of a case's logs and traces, in its run's folder."""
    return key[:12]
