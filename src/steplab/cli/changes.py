"""`steplab changes`."""

from pathlib import Path
from typing import Any

import click

from steplab.cli import output, stored_changes
from steplab.spec import values
from steplab.spec.keys import at


@click.command("changes", params=list(stored_changes.STORE_OPTIONS))
@click.option(
    "--min-effect",
    default="1%",
    metavar="SHARE",
    help="The smallest change that counts (default 1%).",
)
@output.store_option
@output.json_option
def command(min_effect: str, store: Path, as_json: bool, **flags: Any) -> int:
    """Find level shifts, and cases that newly fail, recover or vanish."""
    with at("--min-effect"):
        least = values.share(min_effect)
    return stored_changes.run(store, least, as_json, flags)
