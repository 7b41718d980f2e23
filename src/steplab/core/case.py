"""A case: one workload with one setup."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from steplab.core.model_rules import ModelRules
from steplab.core.setup import Setup

TABLES = ("arg", "env", "compile_options")
"""Keys that hold a table. One entry of a table is named like `arg.seq_len`."""

RIVALS = {"accum": "global_batch", "global_batch": "accum"}
"""Two ways to say one thing: overriding with one clears the other."""


class Case(msgspec.Struct, frozen=True, kw_only=True):
    """What to run."""

    workload: str
    """The name as it was given."""
    setup: Setup = Setup()
    arg: dict[str, Any] = {}
    """Keyword arguments of the workload's function."""
    size: str = "full"
    against: dict[str, Any] = {}
    """The keys in which a baseline differs. Empty when there is no baseline."""
    hardware: str | None = None
    """The profile, by name or file, that `predict` answers for. None is this machine."""
    source: str | None = None
    """The name to load, where that is not `workload`: a file that lies beside its sweep."""
    standing: ModelRules = ModelRules()
    """What lists and policies say of the model. Resolving a case turns it into setup keys."""

    @property
    def loads(self) -> str:
        return self.source or self.workload

    def changed(self, keys: Mapping[str, Any]) -> "Case":
        """This case with other values for some keys. The values must be clean already."""
        fields = asdict(self) | asdict(self.setup)
        fields |= {RIVALS[key]: None for key in keys if key in RIVALS}
        if "workload" in keys:
            fields |= {"source": None, "standing": ModelRules()}
        fields |= {key: value for key, value in keys.items() if "." not in key}
        for key, value in keys.items():
            table, dot, entry = key.partition(".")
            if dot:
                fields[table] = fields[table] | {entry: value}
        fields["setup"] = Setup(**{name: fields.pop(name) for name in Setup.__struct_fields__})
        return Case(**fields)

    def baseline(self) -> "Case | None":
        """The case that this one is measured against."""
        return replace(self, against={}).changed(self.against) if self.against else None

    def identity(self) -> bytes:
        """Equal for equal cases, whatever the order of their tables."""
        fields = asdict(self)
        del fields["standing"]
        if self.hardware is None:  # stored runs know their cases by this
            del fields["hardware"]
        return msgspec.json.encode(fields, order="deterministic")
