"""Did it change? Nightly runs, their history, comparisons, bisection and the report.

Each command has a folder of its name, except `report`, which is in `dashboard/`. `history/` reads
the store as series over time, and `changes/detection/` finds the change points in one series.
Other packages, such as `compat`, import only the names below.
"""

from typing import TYPE_CHECKING

from steplab.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplab.track.history.series import load_histories as load_histories
    from steplab.track.nightly.result import NightlyResult as NightlyResult

__getattr__ = lazy_exports(
    __name__, {"history.series": ["load_histories"], "nightly.result": ["NightlyResult"]}
)
