"""Check and measure a PyTorch training step from one description of it.

Public names load on first use, so that importing steplab does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steplab.api import analyse_trace as analyse_trace
    from steplab.api import bench as bench
    from steplab.api import bisect as bisect
    from steplab.api import changes as changes
    from steplab.api import check as check
    from steplab.api import compare as compare
    from steplab.api import diff_traces as diff_traces
    from steplab.api import nightly as nightly
    from steplab.api import plan as plan
    from steplab.api import predict as predict
    from steplab.api import profile as profile
    from steplab.spec.errors import InputError as InputError
    from steplab.spec.errors import Unsupported as Unsupported
    from steplab.spec.results import BenchResult as BenchResult
    from steplab.spec.results import CheckResult as CheckResult
    from steplab.spec.results import PlanResult as PlanResult
    from steplab.spec.results import PredictResult as PredictResult
    from steplab.spec.results import ProfileResult as ProfileResult
    from steplab.spec.results import Ranking as Ranking
    from steplab.spec.setup import Setup as Setup
    from steplab.spec.workload import Workload as Workload
    from steplab.train.trainer import Trainer as Trainer

__version__ = "0.1.0"

_HOMES = {
    "BenchResult": "spec.results",
    "CheckResult": "spec.results",
    "InputError": "spec.errors",
    "PlanResult": "spec.results",
    "PredictResult": "spec.results",
    "ProfileResult": "spec.results",
    "Ranking": "spec.results",
    "Setup": "spec.setup",
    "Trainer": "train.trainer",
    "Unsupported": "spec.errors",
    "Workload": "spec.workload",
    "analyse_trace": "api",
    "bench": "api",
    "bisect": "api",
    "changes": "api",
    "check": "api",
    "compare": "api",
    "diff_traces": "api",
    "nightly": "api",
    "plan": "api",
    "predict": "api",
    "profile": "api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steplab' has no attribute {name!r}")
    return getattr(import_module(f"steplab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
