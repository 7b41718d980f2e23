"""What `import` did with one run."""

import msgspec


class ImportedRun(msgspec.Struct, frozen=True, kw_only=True):
    run: str
    command: str
    started: str
    machine: str
    statuses: dict[str, int]
    added: bool
    """False if the run was already in the store."""
