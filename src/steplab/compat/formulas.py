"""Keeps a spreadsheet from running the text of a CSV that steplab writes."""

import re

_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.,]*$))")


def escape_formula(cell: str) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
