"""What is stored about a night itself, beside its results."""

import msgspec


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """The command that updated and built the code under test."""

    command: str
    seconds: float
    failure: str | None = None
    output: str = ""
    """Its last lines."""


class NightInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What makes a run a night."""

    sweep: str = ""
    """The sweep's name, with the flags that narrowed it. A case vanishes only within one."""
    coverage: bool = False
    finished: bool = True
    repository: str | None = None
    """The folder of the code under test, where its commits' subjects are looked up."""
    build: Build | None = None
    min_effect: float = 0.01
    """What it was judged by, so that its report says the same whenever it is written."""

    @property
    def failure(self) -> str | None:
        """Why no case ran."""
        return self.build.failure if self.build else None
