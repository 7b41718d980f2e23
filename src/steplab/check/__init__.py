"""Is it right? Compares a setup's steps with a plain loop in fp64.

The other questions use only the names below.
"""

from typing import TYPE_CHECKING

from steplab.core.lazy import lazy_exports

if TYPE_CHECKING:
    from steplab.check.command import CHECK as CHECK
    from steplab.check.result import CheckResult as CheckResult

__getattr__ = lazy_exports(__name__, {"command": ["CHECK"], "result": ["CheckResult"]})
