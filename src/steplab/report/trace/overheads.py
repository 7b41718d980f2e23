"""The table of the host's overheads."""

from steplab.report.html.table import Field, Table
from steplab.report.numbers import duration
from steplab.spec.overheads import KINDS, Costs, Overheads

_MEANINGS = {
    "t1": "the gap before it",
    "t2": "until its first launch",
    "t3": "after its last",
    "t4": "a launch",
    "t5": "between launches",
    "whole": "a call that launches nothing",
}


def overheads_table(overheads: Overheads, top: int) -> Table:
    """The top-level operators that cost the host most over all their calls."""
    costs = overheads.operators
    names = sorted(costs, key=lambda name: -_in_all(costs[name]))[:top]
    fields, legend = [Field("operator", names, is_text=True)], []
    for kind, meaning in _MEANINGS.items():
        means = [getattr(costs[name], kind) for name in names]
        if any(means):
            title = kind if kind == "whole" else kind.upper()
            fields.append(Field(title, [mean and mean.us for mean in means], _time))
            legend.append(f"{title}: {meaning}")
    return Table("Host overheads of one call", fields, f"{'; '.join(legend)}.")


def _in_all(costs: Costs) -> float:
    return float(sum(mean.us * mean.count for kind in KINDS if (mean := getattr(costs, kind))))


def _time(us: float) -> str:
    return f"{us:.1f} µs" if us < 99.95 else duration(us / 1e6)
