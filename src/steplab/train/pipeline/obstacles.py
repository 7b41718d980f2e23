"""Graph breaks: what a recorded graph cannot replay, and where that code runs instead.

A branch on a tensor, a data-dependent shape, a print or a changed attribute has to run as Python.
The smallest module around it becomes an eager module, which is called normally and never split. If
no module is small enough, the last stage runs the user's own code from that point on: the tail.
"""

from torch import nn

from steplab.train.pipeline.graph import SourceLocation


class CaptureObstacles:
    def __init__(self, model: nn.Module, whole: set[str], leaky: frozenset[str]) -> None:
        self._sizes = {
            name: sum(weight.numel() for weight in module.parameters())
            for name, module in model.named_modules()
        }
        self.total = self._sizes[""]
        self.whole = {name: "" for name in whole if self._is_small(name) and name not in leaky}
        """The eager modules, each with the graph break that made it one."""
        self.tail: tuple[int, str] | None = None
        """The index of the torch call at which the tail starts, and the graph break there."""
        self.stale = False
        """Whether the current pass found a new graph break, which makes its graph useless."""
        self.leaky = set(leaky)
        self._reshaped = False

    def begin_pass(self) -> None:
        self.stale = self._reshaped = False

    def can_confine(self, site: SourceLocation) -> bool:
        """Whether an eager module could contain a graph break at this location."""
        return self._module_around(site) is not None

    def report(self, site: SourceLocation, what: str) -> None:
        reason = f"{what} at {site.line}"
        if (name := self._module_around(site)) is not None:
            self.whole.setdefault(name, reason)
            self._reshape()
        elif not self._reshaped and (self.tail is None or site.event < self.tail[0]):
            # A break between two torch calls is reported again just before the tail that already
            # covers it. Only an earlier one moves the tail.
            self.tail, self.stale = (site.event, reason), True

    def leaks(self, name: str) -> None:
        """Rules out an eager module whose data flows other than through arguments and result."""
        self.whole.pop(name, None)
        self.leaky.add(name)
        self._reshape()

    def _reshape(self) -> None:
        """The eager modules changed, which renumbers the calls, so the tail must be found again."""
        self.tail, self.stale, self._reshaped = None, True, True

    def _module_around(self, site: SourceLocation) -> str | None:
        names = (name for name, _ in reversed(site.calls))
        return next((n for n in names if n not in self.leaky and self._is_small(n)), None)

    def _is_small(self, name: str) -> bool:
        """An eager module with most of the weights would leave nothing to split."""
        return bool(name) and self._sizes[name] <= 0.6 * self.total
