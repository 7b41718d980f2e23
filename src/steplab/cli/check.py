"""`steplab check`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.cases import print_outcome, run, run_cases
from steplab.cli.flags import CaseCommand
from steplab.flows.check.command import CHECK
from steplab.flows.expect import Gate, gate, read_expected
from steplab.report.layout import Column, paragraph, table
from steplab.report.runs import tally
from steplab.spec.errors import InputError

_ONLY_COUNTED = {"same": "as expected", "left_out": "left out", "not_built": "not in the zoo"}


@click.command("check", cls=CaseCommand)
@click.option(
    "--expect",
    type=click.Path(path_type=Path),
    metavar="FILE.csv",
    help="Fail where statuses or graph breaks differ from this expected-accuracy file.",
)
@click.option("--update-expect", is_flag=True, help="Write the results into that file.")
def command(expect: Path | None, update_expect: bool, **flags: Any) -> int:
    """Check a training step against a plain eager loop in fp64.

    A workload is a name from `steplab models`, file.py:function, package.module:function,
    torchvision:NAME, timm:NAME, or hf: and a hub id, a folder or a config.json.

    \b
      steplab check model.py:workload --compile inductor
      steplab check resnet18 --dp 2 --accum 4
      steplab check --suite timm --policy timm_models.yaml --expect expected.csv
    """
    if expect is None and update_expect:
        raise InputError("--update-expect needs the file, as --expect FILE.csv")
    expected = None if expect is None else read_expected(expect, update=update_expect)
    if expected is None or flags["dry_run"]:
        return run_cases(CHECK, flags)
    outcome = run(CHECK, flags)
    verdicts = gate(expected, outcome.results, outcome.selection.leaves_out, update=update_expect)
    print_outcome(outcome, flags, expect=verdicts)
    if not flags["as_json"]:
        output.print_lines(_lines(verdicts, output.width()))
    return 0 if verdicts.passed else 1


def _lines(verdicts: Gate, width: int) -> Iterator[Text]:
    yield Text()
    if shown := [model for model in verdicts.models if model.verdict not in _ONLY_COUNTED]:
        breaks = [_change(m.expected_graph_breaks, m.graph_breaks) for m in shown]
        columns = [
            Column("verdict", [model.verdict for model in shown], left=True),
            Column("accuracy", [_change(m.expected_status, m.status) for m in shown], left=True),
            Column("breaks", breaks, left=True),
        ]
        yield from table([Column("model", [m.name for m in shown], left=True)], columns, width)
    yield paragraph(_summary(verdicts), width)


def _change(then: object, now: object) -> str:
    if then is None or now is None or then == now:
        return "" if now is None else str(now)
    return f"{then} -> {now}"


def _summary(verdicts: Gate) -> str:
    models = verdicts.models
    counts = tally(Counter(_ONLY_COUNTED.get(model.verdict, model.verdict) for model in models))
    summary = f"Against {verdicts.file}: {counts or 'no models'}."
    counted = (model.expected_graph_breaks is not None for model in models)
    if any(counted) and all(model.graph_breaks is None for model in models):
        summary += " Graph breaks were not compared, since nothing was compiled."
    if verdicts.updated:
        return f"{summary} The file is updated."
    if any(model.fails and model.verdict != "missing" for model in models):
        summary += " To accept these results, add --update-expect."
    if any(model.verdict == "missing" for model in models):
        summary += " To go without a missing model, --exclude it or delete its row."
    return summary
