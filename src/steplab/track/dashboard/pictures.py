"""Which of a report's charts become PNG files, and by what names."""

import re
from dataclasses import dataclass

from steplab.track.dashboard.content import ChartGroup, Report, Section

_MOST_OF_A_SECTION = 6


@dataclass(frozen=True)
class PngFigure:
    file: str
    """It holds the run's id, so that older comments keep their charts in a shared folder."""
    description: str
    section: Section
    figure: ChartGroup


def pictures(report: Report) -> list[PngFigure]:
    found = []
    for section in report.sections:
        of_cards = [card.chart for card in section.cards if card.chart]
        figures = [ChartGroup("", of_cards)] * bool(of_cards) + list(section.figures)
        for number, figure in enumerate(figures[:_MOST_OF_A_SECTION], 1):
            file = f"{slug(report.run)}-{slug(section.title)}-{number}.png"
            found.append(PngFigure(file, f"{section.title}, chart {number}", section, figure))
    return found


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
