"""`steplab compare`."""

from pathlib import Path

import click

from steplab.cli import output
from steplab.history.compare import compare
from steplab.report import compare as report
from steplab.report.cases import labels
from steplab.spec import values
from steplab.spec.keys import at
from steplab.store.store import Store


@click.command("compare")
@click.argument("before", required=False)
@click.argument("after", required=False)
@click.option(
    "--min-effect", default="1%", metavar="SHARE", help="The least change that matters (1%)."
)
@click.option(
    "--repo",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where to look up the commits between the runs.",
)
@output.store_option
@output.json_option
def command(
    before: str | None,
    after: str | None,
    min_effect: str,
    repo: Path | None,
    store: Path,
    as_json: bool,
) -> int:
    """Say which cases are faster or slower in one run than in another.

    A run is `latest`, an id, or the start or end of one. AFTER is by default the latest, and
    BEFORE the one before it. The exit status is 1 if a case is slower or newly fails.
    """
    with at("--min-effect"):
        least = values.share(min_effect)
    with Store(store) as stored:
        found = compare(stored, before, after, labels, least, repo)
    if as_json:
        output.print_json(found)
    else:
        output.print_lines(report.lines(found, output.width()))
    return 0 if found else 1
