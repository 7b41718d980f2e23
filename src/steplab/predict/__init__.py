"""Predicts a step on other hardware: records its operators, and simulates them on a profile.

Other packages import only the names below.
"""

from typing import TYPE_CHECKING

from steplab.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplab.predict.plan.result import PlanResult as PlanResult
    from steplab.predict.result import PredictResult as PredictResult

__getattr__ = lazy_exports(__name__, {"plan.result": ["PlanResult"], "result": ["PredictResult"]})
