"""`steplab report`: `build` decides what a run's report says, and `files` writes it."""

from steplab.track.dashboard.build import LAST, build_report
from steplab.track.dashboard.files import write_report

__all__ = ["LAST", "build_report", "write_report"]
