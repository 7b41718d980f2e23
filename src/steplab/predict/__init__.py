"""What would it do elsewhere? Records a step, and simulates it on a hardware profile.

The other questions use only the names below.
"""

from typing import TYPE_CHECKING

from steplab.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplab.predict.plan.result import PlanResult as PlanResult
    from steplab.predict.result import PredictResult as PredictResult

__getattr__ = lazy_exports(__name__, {"plan.result": ["PlanResult"], "result": ["PredictResult"]})
