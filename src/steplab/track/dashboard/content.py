"""What a report says, before it is laid out as HTML, Markdown or PNG.

Every string here is plain text and may come from a user, so each layout must escape all of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from steplab.ui.html.table import DisplayTable

Tone = Literal["good", "bad", "warn", "plain"]
Numbers = Any
"""A list or an array of floats. NaN is a gap."""


@dataclass(frozen=True)
class ChartLine:
    name: str
    x: Numbers
    y: Numbers
    band: tuple[Numbers, Numbers] | None = None
    """The low and the high end of each point's interval."""
    marks: Mapping[int, str] = field(default_factory=dict)
    """For the index of each point where a change begins or ends, its description."""
    failed: Sequence[int] = ()
    """The indexes of the points that are gaps because the case failed."""
    labels: Sequence[str] = ()
    """A name for each point of a scatter plot."""
    guide: bool = False
    """Whether it is a dashed reference line, such as ideal scaling."""


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    """`ms`, `s`, `MB`, `×`, `%` (of values from 0 to 1), or nothing."""
    lines: Sequence[ChartLine]
    kind: Literal["time", "scaling", "scatter"] = "time"
    """In `time`, x is in seconds since 1970. The others have logarithmic axes."""
    x_title: str = ""


@dataclass(frozen=True)
class BarChart:
    title: str
    rows: Sequence[tuple[str, float, str]]
    """For each bar: its name, its value, and that value as text."""


@dataclass(frozen=True)
class ChartGroup:
    """Charts that belong together: one tab of a section, and one PNG file."""

    title: str
    charts: Sequence[Chart | BarChart]


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    note: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Card:
    """One change, or one finding."""

    subject: str
    verdict: str
    tone: Tone = "plain"
    facts: Sequence[tuple[str, str]] = ()
    chart: Chart | None = None
    case: int | None = None
    """The index of its case in `Report.cases`."""


@dataclass(frozen=True)
class Section:
    """Its parts are shown in this order."""

    title: str
    lead: str = ""
    tone: Tone = "plain"
    """The colour of `lead`, the sentence that opens the section."""
    tiles: Sequence[Tile] = ()
    cards: Sequence[Card] = ()
    facts: Sequence[tuple[str, str]] = ()
    chart_groups: Sequence[ChartGroup] = ()
    tables: Sequence[DisplayTable] = ()
    verbatim: str = ""
    """Preformatted text, such as a command or a traceback."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class CaseView:
    """What the page shows of one case when it is opened."""

    title: str
    status: str
    sections: Sequence[Section]


@dataclass(frozen=True)
class Report:
    run: str
    title: str
    byline: str
    sections: Sequence[Section]
    """The first says what changed."""
    cases: Sequence[CaseView] = field(default_factory=list)


def case_link(place: int | None) -> str | None:
    return None if place is None else f"#case-{place + 1}"


def tone_of(status: str) -> Tone:
    tones: dict[str, Tone] = {"ok": "good", "skipped": "plain", "inconclusive": "warn"}
    return tones.get(status, "bad")
