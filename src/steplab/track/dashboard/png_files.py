"""Decides which of a report's charts become PNG files, and names the files."""

import re
from dataclasses import dataclass

from steplab.track.dashboard.content import ChartGroup, Report, Section

_MOST_OF_A_SECTION = 6


@dataclass(frozen=True)
class PngFile:
    file: str
    """It includes the run's id, so that runs can share a folder without replacing each other's."""
    description: str
    section: Section
    group: ChartGroup


def png_files(report: Report) -> list[PngFile]:
    found = []
    for section in report.sections:
        of_cards = [card.chart for card in section.cards if card.chart]
        groups = [ChartGroup("", of_cards)] * bool(of_cards) + list(section.chart_groups)
        for number, group in enumerate(groups[:_MOST_OF_A_SECTION], 1):
            file = f"{slug(report.run)}-{slug(section.title)}-{number}.png"
            found.append(PngFile(file, f"{section.title}, chart {number}", section, group))
    return found


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
