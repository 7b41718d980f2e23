"""The report of a stored run: `build` says what is in it, and `files` lays it out and writes it."""

from steplab.track.dashboard.build import LAST, build_report
from steplab.track.dashboard.files import write_report

__all__ = ["LAST", "build_report", "write_report"]
