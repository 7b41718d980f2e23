"""What model lists and policy files say about one model.

It travels with the case and is stored with it, so a resumed run needs none of those files again.
"""

import msgspec


class PolicyRule(msgspec.Struct, frozen=True):
    """One mention of a model in a policy file."""

    file: str
    key: str
    """Dotted, as in `skip.device.cpu`."""
    kinds: tuple[str, ...]
    """The suites whose kind of file this may be. Some keys mean something else in each."""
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
        """Of several files that give this key, the last wins."""
        return next((rule for rule in reversed(self.rules) if rule.key == key), None)
