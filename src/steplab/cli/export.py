"""`steplab export`."""

from pathlib import Path

import click

from steplab.cli.output import store_option
from steplab.report.export import results_of, run_document, to_csv, to_json
from steplab.spec.errors import InputError
from steplab.store.store import Store


@click.command("export")
@click.argument("run", required=False)
@click.option("--all", "everything", is_flag=True, help="Every run, the oldest first.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json"], case_sensitive=False),
    help="Default: by the output's ending, else csv.",
)
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Default: print it."
)
@store_option
def command(
    run: str | None,
    everything: bool,
    form: str | None,
    as_json: bool,
    output: Path | None,
    store: Path,
) -> None:
    """Write a run's results (by default the latest run's) as CSV or JSON."""
    if everything and run:
        raise InputError("give a run or --all, not both")
    with Store(store) as stored:
        chosen = stored.runs()[::-1] if everything else [stored.run(run)]
        runs = [(each, results_of(stored, each)) for each in chosen]
    by_ending = "json" if output and output.suffix.lower() == ".json" else "csv"
    if as_json or (form or by_ending) == "json":
        documents = [run_document(*pair) for pair in runs]
        text = to_json({"runs": documents} if everything else documents[0]) + "\n"
    else:
        text = to_csv(runs)
    _write(text.encode(), output)


def _write(data: bytes, output: Path | None) -> None:
    if output is None:
        click.echo(data, nl=False)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
