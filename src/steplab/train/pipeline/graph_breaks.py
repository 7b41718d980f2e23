"""Graph breaks: what a recorded graph cannot replay, and where that code runs instead.

A branch on a tensor, a data-dependent shape, a print or a changed attribute has to run as Python.
The smallest module around it becomes an eager module, which is called normally and never split. If
no module is small enough, the last stage runs the user's own code from that point on: the tail.
"""

from torch import nn

from steplab.train.parameters import weight_count
from steplab.train.pipeline.graph import SourceLocation


class GraphBreaks:
    def __init__(
        self, model: nn.Module, eager_modules: set[str], never_eager: frozenset[str]
    ) -> None:
        self._sizes = {
            name: sum(map(weight_count, module.parameters()))
            for name, module in model.named_modules()
        }
        self.total = self._sizes[""]
        self.eager_modules = {
            name: "" for name in eager_modules if self._is_small(name) and name not in never_eager
        }
        """The eager modules, each with the graph break that made it one."""
        self.tail: tuple[int, str] | None = None
        """The index of the torch call at which the tail starts, and the graph break there."""
        self.must_record_again = False
        """Whether the current pass found a new graph break, which makes its graph useless."""
        self.never_eager = set(never_eager)
        self._renumbered = False

    def begin_pass(self) -> None:
        self.must_record_again = self._renumbered = False

    def fits_in_module(self, location: SourceLocation) -> bool:
        """Whether an eager module could contain a graph break at this location."""
        return self._module_around(location) is not None

    def report(self, location: SourceLocation, what: str) -> None:
        reason = f"{what} at {location.line}"
        if (name := self._module_around(location)) is not None:
            self.eager_modules.setdefault(name, reason)
            self._restart()
        elif not self._renumbered and (self.tail is None or location.call_index < self.tail[0]):
            # A break between two torch calls is reported again just before the tail that already
            # covers it. Only an earlier one moves the tail.
            self.tail, self.must_record_again = (location.call_index, reason), True

    def rule_out(self, name: str) -> None:
        """Rules out an eager module whose data flows other than through arguments and result."""
        self.eager_modules.pop(name, None)
        self.never_eager.add(name)
        self._restart()

    def _restart(self) -> None:
        """The eager modules changed, which renumbers the calls, so the tail must be found again."""
        self.tail, self.must_record_again, self._renumbered = None, True, True

    def _module_around(self, location: SourceLocation) -> str | None:
        names = (name for name, _ in reversed(location.module_stack))
        return next((n for n in names if n not in self.never_eager and self._is_small(n)), None)

    def _is_small(self, name: str) -> bool:
        """An eager module with most of the weights would leave nothing to split."""
        return bool(name) and self._sizes[name] <= 0.6 * self.total
