"""What model lists and policy files say about one model.

The rules are stored with the case, so a resumed run does not need those files again.
"""

import msgspec


class PolicyRule(msgspec.Struct, frozen=True):
    """One mention of a model in a policy file."""

    file: str
    key: str
    """Dotted, as in `skip.device.cpu`."""
    kinds: tuple[str, ...]
    """The suites that the file may belong to. Some keys have a different meaning in each suite."""
    value: float | None = None

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"


class ModelRules(msgspec.Struct, frozen=True, kw_only=True):
    suite: str | None = None
    listed_batch: int | None = None
    unbuilt: bool = False
    """Whether it is one of PyTorch's models that the zoo lacks."""
    rules: tuple[PolicyRule, ...] = ()

    def rule(self, key: str) -> PolicyRule | None:
        """The rule with this key, if any. If several files give it, the last wins."""
        return next((rule for rule in reversed(self.rules) if rule.key == key), None)
