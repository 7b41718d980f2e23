"""A figure as a PNG file, for places that run no scripts."""

import io
import math
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib import dates, ticker
from matplotlib.figure import Figure as Canvas

from steplab.track.dashboard.content import BarChart, Chart, ChartGroup, ChartLine
from steplab.ui.layout import printable

_COLOURS = ("#2f6fd0", "#d9730d", "#1a9677", "#9557c9", "#c9477f", "#8a7a12", "#1d97b8", "#6b7482")
_BAD, _FAINT = "#c93b27", "#5b6472"
_DAY_S = 86_400
_MOST_DOTS = 40
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a model's name
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c4cad3",
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def to_png(figure: ChartGroup) -> bytes:
    across = min(2, len(figure.charts))
    down = math.ceil(len(figure.charts) / across)
    bars = max(
        (len(chart.rows) for chart in figure.charts if isinstance(chart, BarChart)), default=0
    )
    height = down * (0.8 + 0.26 * bars if bars else 2.8) + 0.5
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # letters that the font lacks
        canvas = Canvas(figsize=(10 if across > 1 else 7, height), dpi=110, layout="constrained")
        legend: dict[str, Any] = {}
        for place, chart in enumerate(figure.charts, 1):
            axes = canvas.add_subplot(down, across, place)
            axes.set_title(_label(chart.title, 64))
            legend |= _bars(axes, chart) if isinstance(chart, BarChart) else _chart(axes, chart)
        if figure.title:
            canvas.suptitle(_label(figure.title, 90), x=0.01, ha="left", fontweight="bold")
        if len(legend) > 1:
            names = [_label(name, 40) for name in legend]
            canvas.legend(
                list(legend.values()), names, loc="outside lower center", ncols=across + 1
            )
        data = io.BytesIO()
        canvas.savefig(data, format="png", facecolor="white")
    return data.getvalue()


def _bars(axes: Any, chart: BarChart) -> dict[str, Any]:
    names, lengths, texts = zip(*chart.rows, strict=True)
    drawn = axes.barh(range(len(names)), lengths, color=_COLOURS[0], height=0.6)
    axes.bar_label(drawn, texts, padding=3)
    axes.set_yticks(range(len(names)), [_label(name, 36) for name in names])
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    axes.margins(x=0.2)
    axes.invert_yaxis()
    return {}


def _chart(axes: Any, chart: Chart) -> dict[str, Any]:
    """Returns what the legend needs."""
    drawn = {line.name: _line(axes, chart, line, place) for place, line in enumerate(chart.lines)}
    x = np.concatenate([np.asarray(line.x, float) for line in chart.lines])
    if chart.kind == "time":
        margin = max(1.5, np.ptp(x) / _DAY_S * 0.02)
        axes.set_xlim(x.min() / _DAY_S - margin, x.max() / _DAY_S + margin)
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        axes.set(xscale="log", yscale="log", xlabel=_label(chart.x_title, 40))
        for axis, (low, high) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
            narrow = high < 6 * low
            steps = (1.0, 2.0, 5.0) if high < 300 * low else (1.0,)
            axis.set_major_locator(
                ticker.MaxNLocator(5) if narrow else ticker.LogLocator(subs=steps)
            )
            axis.set_minor_locator(ticker.NullLocator())
        if chart.kind == "scaling":
            axes.set_xticks(np.unique(x)[:: math.ceil(len(np.unique(x)) / 10)])
        unit = chart.unit if chart.kind == "scatter" else ""
        axes.xaxis.set_major_formatter(lambda value, _: _tick(value, unit))
    axes.yaxis.set_major_formatter(lambda value, _: _tick(value, chart.unit))
    axes.grid(axis="y")
    return {name: handle for name, handle in drawn.items() if name}


def _line(axes: Any, chart: Chart, line: ChartLine, place: int) -> Any:
    x = np.asarray(line.x, float) / (_DAY_S if chart.kind == "time" else 1)
    y = np.asarray(line.y, float)
    if line.guide:
        return axes.plot(x, y, "--", color=_FAINT, linewidth=0.9)[0]
    colour = _COLOURS[place % len(_COLOURS)]
    seen = np.pad(np.isfinite(y), 1)
    alone = seen[1:-1] & ~seen[:-2] & ~seen[2:]  # a line needs two points
    (handle,) = axes.plot(
        x,
        y,
        "o" if chart.kind == "scatter" else "o-",
        color=colour,
        linewidth=1.3,
        markersize=3.5,
        markevery=None if seen.sum() <= _MOST_DOTS or chart.kind != "time" else list(alone),
    )
    if line.band:
        axes.fill_between(x, *line.band, color=colour, alpha=0.12, linewidth=0)
    for mark in line.marks:
        if len(chart.lines) == 1:
            axes.axvline(x[mark], color=colour, linestyle=":", linewidth=1)
        axes.plot(x[mark], y[mark], "D", color=colour, markerfacecolor="white", markersize=6)
    if len(line.failed):
        floor = [0.03] * len(line.failed)
        axes.plot(
            x[list(line.failed)], floor, "x", color=_BAD, transform=axes.get_xaxis_transform()
        )
    return handle


def _tick(value: float, unit: str) -> str:
    if unit == "%":
        return f"{value * 100:.4g}%"
    return f"{value:,.6g}{unit if unit == '×' else ' ' + unit}".strip()


def _label(text: str, room: int) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= room else f"{text[: room // 2]}…{text[-room // 2 + 1 :]}"
