"""`steplab merge`."""

from contextlib import ExitStack
from pathlib import Path

import click

from steplab.cli import output
from steplab.core.errors import InputError
from steplab.store.merge import merge
from steplab.store.store import Store
from steplab.ui.layout import printable
from steplab.ui.numbers import plural


@click.command("merge")
@click.argument("sources", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="DIR…")
@output.store_option
@output.json_option
def command(sources: tuple[Path, ...], store: Path, as_json: bool) -> None:
    """Copy the runs of other stores into this one, with their logs and traces.

    Each result keeps the hardware that it ran on. Merging the same store again changes nothing.

    \b
      steplab merge a100/steplab-results h100/steplab-results --store all-results
    """
    with ExitStack() as stack:
        others = [stack.enter_context(_open(source, store)) for source in sources]
        target = stack.enter_context(Store(store, create=True, notice=output.notice))
        merged = {str(other.folder): merge(other, target) for other in others}
    if as_json:
        output.print_json({"merged": merged})
        return
    for name, own in merged.items():
        known = f"; {own.known:,} were there already" * bool(own.known)
        added = f"{plural(own.runs, 'run')} and {plural(own.results, 'result')}"
        click.echo(printable(f"{name}: added {added}{known}."))


def _open(source: Path, target: Path) -> Store:
    if source.expanduser().resolve() == target.expanduser().resolve():
        raise InputError(f"{source} is the store to merge into; name another with --store")
    if not Store.exists(source):
        raise InputError(f"{source} is not a store: it has no steplab.sqlite")
    return Store(source, notice=output.notice)
