"""Predicts a step on other hardware: records its operators, and simulates them on a profile.

`recording/` records the step, `kernels/` gives each operator's time on a device, `collectives.py`
gives each transfer's, and `step/` simulates the ranks. `predictor.py` joins them. `calibrate/` and
`plan/` are the commands of those names.

Other packages import only the names below.
"""

from typing import TYPE_CHECKING

from steplab.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplab.predict.plan.result import PlanResult as PlanResult
    from steplab.predict.result import PredictResult as PredictResult

__getattr__ = lazy_exports(__name__, {"plan.result": ["PlanResult"], "result": ["PredictResult"]})
