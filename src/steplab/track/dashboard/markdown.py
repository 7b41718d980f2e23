"""A report as GitHub's Markdown.

GitHub finds mentions and issue numbers after it has undone backslashes and entities, so only a code
span keeps `@name` and `#12` as text.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from steplab.track.dashboard.content import Card, Report, Section
from steplab.track.dashboard.pictures import pictures
from steplab.ui.html.table import DisplayTable
from steplab.ui.layout import printable

PAGE = "index.html"
_LONGEST_TEXT = 400
_FOLDED_FROM = 15
_MARKS = {"bad": "🔴", "warn": "🟡", "good": "🟢", "plain": "⚪"}
_PLAIN = re.compile(r"(?:[^\W_]|[ ,.;%×±–−→·'()/=+-]|:(?= )|(?<=\d):(?=\d\d )|(?<=\w)_(?=[^\W_]))*")
_ACTIVE = re.compile(
    r"www\.|[a-z]-\d|\b[0-9a-f]{7,}\b|^([-+]|\d+[.)])( |$)|^[- =]+$|__", re.IGNORECASE
)
"""Plain characters that still make a link (GH-12, a commit), a list, a heading or bold type."""
_CUT = "\n*Cut to fit a comment. The page from `steplab report` has the rest.*\n"


@dataclass(frozen=True)
class _MarkdownBlock:
    """It may be cut between its rows, and is valid Markdown with any number of them."""

    head: str
    rows: Sequence[str] = ()
    tail: str = ""

    def written(self, count: int | None = None) -> str:
        rows = self.rows[:count]
        more = len(self.rows) - len(rows)
        ending = f"\nand {more:,} more\n" * bool(more)
        return f"{self.head}{''.join(rows)}{ending}{self.tail}\n"

    def within(self, room: int) -> str:
        """With as many rows as fit; nothing if that is none."""
        used, count = len(self.written(0)), 0
        while count < len(self.rows) and used + len(self.rows[count]) <= room:
            used += len(self.rows[count])
            count += 1
        return self.written(count) if count else ""


def to_markdown(report: Report, hosted_at: str | None = "", limit: int | None = None) -> str:
    """`hosted_at` comes before the names of the report's files; with None they are left out.

    What is over `limit` characters is cut from the end, so what changed is the last to go.
    """
    blocks = list(_blocks(report, hosted_at))
    whole = "".join(block.written() for block in blocks)
    if limit is None or len(whole) <= limit:
        return whole
    kept = ""
    for block in blocks:
        room = limit - len(_CUT) - len(kept)
        if len(block.written()) > room:
            kept += block.within(room)
            break
        kept += block.written()
    return re.sub(r"#+ [^\n]*\n+\Z", "", kept) + _CUT


def code(text: str) -> str:
    text = " ".join(printable(text.replace("\r", " ")).split())
    text = text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if len(fence) > 20:  # GitHub takes a long fence for plain text
        text, fence = text.replace("`", "'"), "`"
    space = " " * ("`" in text or text.endswith("\\"))
    return f"{fence}{space}{text}{space}{fence}" if text else ""


def plain(text: str) -> str:
    """As it is where nothing in it means anything to GitHub, else as code."""
    text = " ".join(text.split())
    harmless = len(text) <= _LONGEST_TEXT and _PLAIN.fullmatch(text) and not _ACTIVE.search(text)
    return text if harmless else code(text)


def _blocks(report: Report, hosted_at: str | None) -> Iterator[_MarkdownBlock]:
    link = "" if hosted_at is None else f" · [the full page]({hosted_at}{PAGE})"
    byline = " · ".join(map(plain, report.byline.split(" · ")))
    yield _MarkdownBlock(f"## {plain(report.title)}\n\n{byline}{link}\n")
    drawn = [] if hosted_at is None else pictures(report)
    for section in report.sections:
        images = [
            f"![{picture.description}]({hosted_at}{picture.file})\n"
            for picture in drawn
            if picture.section is section
        ]
        if parts := list(_section(section, images)):
            yield _MarkdownBlock(f"### {plain(section.title)}\n")
            yield from parts


def _section(section: Section, images: list[str]) -> Iterator[_MarkdownBlock]:
    if section.lead:
        mark = "" if section.tone == "plain" else _MARKS[section.tone] + " "
        yield _MarkdownBlock(f"{mark}**{plain(section.lead)}**\n")
    items = [
        *(
            f"- {plain(tile.title)}: **{plain(tile.value)}** {plain(tile.note)}".rstrip() + "\n"
            for tile in section.tiles
        ),
        *map(_card, section.cards),
        *(f"- {plain(name)}: {plain(text)}\n" for name, text in section.facts),
    ]
    if items:
        yield _MarkdownBlock("", items)
    yield from map(_MarkdownBlock, images)
    yield from (_table(table, section) for table in section.tables if table.length)
    if section.verbatim:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", section.verbatim)), default=0))
        yield _MarkdownBlock(f"{fence}\n{printable(section.verbatim)}\n{fence}\n")
    yield from (_MarkdownBlock(plain(note) + "\n") for note in section.notes)


def _card(card: Card) -> str:
    facts = "".join(f"  - {plain(name)}: {plain(text)}\n" for name, text in card.facts)
    return f"- {_MARKS[card.tone]} {code(card.subject)}: **{plain(card.verdict)}**\n{facts}"


def _table(table: DisplayTable, section: Section) -> _MarkdownBlock:
    def row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"

    fields = [field for field in table.filled if not field.detail]
    columns = [
        list(map(code if field is fields[0] and field.is_text else plain, field.cells))
        for field in fields
    ]
    head = row([plain(field.title) for field in fields])
    head += row([":--" if field.is_text else "--:" for field in fields])
    rows = [row(cells) for cells in zip(*columns, strict=True)]
    note = f"\n{plain(table.note)}\n" if table.note else ""
    if table.length >= _FOLDED_FROM:
        fold = f"<details><summary>{table.title} ({table.length:,})</summary>\n\n"  # our own words
        return _MarkdownBlock(fold + head, rows, f"{note}\n</details>\n")
    title = "" if table.title == section.title else f"**{plain(table.title)}**\n\n"
    return _MarkdownBlock(title + head, rows, note)
