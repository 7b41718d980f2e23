"""A report as one page. Charts go in as data, and the page draws those that are looked at."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from steplab.track.dashboard.content import Chart, ChartLine, Numbers, Report, case_link, tone_of
from steplab.track.dashboard.pictures import slug
from steplab.ui.html.page import render

_TEMPLATE = Path(__file__).with_name("dashboard.html")

_PACKED_FROM = 16
_GAP = 0xFFFF


def to_html(report: Report) -> str:
    charts = _Charts()
    helpers = {"slug": slug, "case_link": case_link, "tone_of": tone_of}
    return render(_TEMPLATE, title=report.title, report=report, charts=charts, **helpers)


class _Charts:
    """Collects the charts as the template meets them, for `charts.js`."""

    def __init__(self) -> None:
        self._charts: list[dict[str, Any]] = []
        self._axes: dict[bytes, int] = {}

    def add(self, chart: Chart) -> int:
        lines = [self._line(line) for line in chart.lines]
        self._charts.append({"kind": chart.kind, "unit": chart.unit, "lines": lines})
        if chart.x_title:
            self._charts[-1]["xTitle"] = chart.x_title
        return len(self._charts) - 1

    def document(self) -> dict[str, Any]:
        axes = [np.frombuffer(axis).tolist() for axis in self._axes]
        return {"charts": self._charts, "axes": axes}

    def _line(self, line: ChartLine) -> dict[str, Any]:
        axis = self._axes.setdefault(np.asarray(line.x, float).tobytes(), len(self._axes))
        optional = {
            "name": line.name,
            "band": line.band and list(map(_packed, line.band)),
            "marks": dict(line.marks),
            "failed": _spans(line.failed),
            "labels": list(line.labels),
            "guide": line.guide,
        }
        return {"x": axis, "y": _packed(line.y)} | {k: v for k, v in optional.items() if v}


def _packed(values: Numbers) -> Any:
    """A long series takes two bytes a point: steps of equal ratio from its least to its most."""
    values = np.asarray(values, float)
    seen = np.isfinite(values)
    if len(values) < _PACKED_FROM or not seen.any() or values[seen].min() <= 0:
        return [float(f"{v:.6g}") if ok else None for v, ok in zip(values, seen, strict=True)]
    logs = np.log(values[seen])
    step = np.ptp(logs) / (_GAP - 1) or 1.0
    codes = np.full(len(values), _GAP, "<u2")
    codes[seen] = np.rint((logs - logs.min()) / step)
    text = base64.b64encode(codes.tobytes()).decode()
    return {"least": float(values[seen].min()), "step": float(step), "codes": text}


def _spans(places: Numbers) -> list[list[int]]:
    """As first and last, since a case that fails tends to go on failing."""
    if not len(places):
        return []
    runs = np.split(np.asarray(places), np.flatnonzero(np.diff(places) > 1) + 1)
    return [[int(run[0]), int(run[-1])] for run in runs]
