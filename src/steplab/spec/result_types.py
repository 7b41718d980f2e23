"""The record that each command stores."""

from steplab.spec.nightly import NightlyResult
from steplab.spec.results import (
    BenchResult,
    CheckResult,
    PlanResult,
    PredictResult,
    ProfileResult,
    Result,
)

RESULT_TYPES: dict[str, type[Result]] = {
    "bench": BenchResult,
    "check": CheckResult,
    "nightly": NightlyResult,
    "plan": PlanResult,
    "predict": PredictResult,
    "profile": ProfileResult,
}
