"""Shows how tensor parallelism split a model."""

from collections.abc import Iterator

from rich.text import Text

from steplab.core.layout_report import LayoutReport
from steplab.ui.layout import Column, paragraph, table


def lines(report: LayoutReport, width: int, label: str = "") -> Iterator[Text]:
    yield paragraph(label + report.tp_heading(), width)
    modules = Column("modules", list(report.tp_plan), left=True)
    yield from table([modules], [Column("style", list(report.tp_plan.values()), left=True)], width)
