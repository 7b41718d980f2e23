"""Where a run's cases are run. A launcher is a `Site`, chosen in `choose.py`."""
