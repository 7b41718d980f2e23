"""The table of the host's overheads."""

from steplab.sim.hardware.overheads import KINDS, OperatorOverheads, Overheads
from steplab.ui.html.table import DisplayColumn, DisplayTable
from steplab.ui.numbers import duration

_MEANINGS = {
    "t1": "gap before the operator",
    "t2": "time until its first launch",
    "t3": "time after its last launch",
    "t4": "one launch call",
    "t5": "time between launches",
    "whole": "time of a call that launches nothing",
}


def overheads_table(overheads: Overheads, top: int) -> DisplayTable:
    """The top-level operators that cost the host most over all their calls."""
    costs = overheads.operators
    names = sorted(costs, key=lambda name: -_total_us(costs[name]))[:top]
    fields, legend = [DisplayColumn("operator", names, is_text=True)], []
    for kind, meaning in _MEANINGS.items():
        means = [getattr(costs[name], kind) for name in names]
        if any(means):
            title = kind if kind == "whole" else kind.upper()
            fields.append(DisplayColumn(title, [mean and mean.us for mean in means], _time))
            legend.append(f"{title}: {meaning}")
    return DisplayTable("Host overheads of one call", fields, f"{'; '.join(legend)}.")


def _total_us(costs: OperatorOverheads) -> float:
    return float(sum(mean.us * mean.count for kind in KINDS if (mean := getattr(costs, kind))))


def _time(us: float) -> str:
    return f"{us:.1f} µs" if us < 99.95 else duration(us / 1e6)
