"""What a graph cannot hold, and how each is worked round.

A branch on a tensor, a shape that depends on values, a print or a changed attribute has to run as
Python. The smallest module around it is then kept whole. Where there is none, the last stage runs
the user's own code from there on: that is the tail.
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
        """The modules that are kept whole, each with the reason."""
        self.tail: tuple[int, str] | None = None
        """The event at which the tail starts, and the reason."""
        self.stale = False
        """Whether the pass that is being recorded has to be recorded again."""
        self.leaky = set(leaky)
        self._reshaped = False

    def begin_pass(self) -> None:
        self.stale = self._reshaped = False

    def can_confine(self, site: SourceLocation) -> bool:
        return self._module_around(site) is not None

    def report(self, site: SourceLocation, what: str) -> None:
        reason = f"{what} at {site.line}"
        if (name := self._module_around(site)) is not None:
            self.whole.setdefault(name, reason)
            self._reshape()
        elif not self._reshaped and (self.tail is None or site.event < self.tail[0]):
            # What happens between two calls is met again just before the tail, which holds it.
            self.tail, self.stale = (site.event, reason), True

    def leaks(self, name: str) -> None:
        """Tensors get into or out of this module other than as its arguments and result."""
        self.whole.pop(name, None)
        self.leaky.add(name)
        self._reshape()

    def _reshape(self) -> None:
        """Events are now numbered differently, so the tail's start has to be found again."""
        self.tail, self.stale, self._reshaped = None, True, True

    def _module_around(self, site: SourceLocation) -> str | None:
        names = (name for name, _ in reversed(site.calls))
        return next((n for n in names if n not in self.leaky and self._is_small(n)), None)

    def _is_small(self, name: str) -> bool:
        """Keeping most of the model whole would leave nothing to split."""
        return bool(name) and self._sizes[name] <= 0.6 * self.total
