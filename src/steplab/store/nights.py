"""What is stored about a nightly run as a whole, apart from its results."""

import msgspec


class Build(msgspec.Struct, frozen=True, kw_only=True):
    """The command that updated and built the code under test."""

    command: str
    seconds: float
    failure: str | None = None
    output: str = ""
    """The last lines that it printed."""


class NightInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The extra record that a nightly run has."""

    sweep: str = ""
    """The sweep's name, with the flags that narrowed it. A case is reported as missing only
    between runs that have the same value here."""
    coverage: bool = False
    finished: bool = True
    repository: str | None = None
    """The folder of the code under test, where commit messages are looked up."""
    build: Build | None = None
    min_effect: float = 0.01
    """The run's `--min-effect`, so that its report is the same whenever it is written."""

    @property
    def failure(self) -> str | None:
        """Why no case ran."""
        return self.build.failure if self.build else None
