"""`steplab prune`."""

from pathlib import Path

import click

from steplab.cli import output
from steplab.store.store import Store
from steplab.track.nightly.prune import prune
from steplab.ui.numbers import memory


@click.command("prune")
@click.option(
    "--keep-traces",
    type=click.IntRange(0),
    required=True,
    metavar="N",
    help="Keep the traces of each sweep's last N nightly runs.",
)
@output.store_option
@output.json_option
def command(keep_traces: int, store: Path, as_json: bool) -> None:
    """Delete the profiler traces of old nightly runs.

    Their results stay, and `steplab changes` can still explain a regression without the traces.
    """
    with Store(store, notice=output.notice) as stored:
        freed_mb = prune(stored, keep_traces) / 1e6
    if as_json:
        output.print_json({"freed_mb": freed_mb})
    else:
        click.echo(f"Freed {memory(freed_mb)}.")
