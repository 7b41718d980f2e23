"""`steplab publish`."""

from pathlib import Path

import click

from steplab.cli import output
from steplab.cli.report import last_option
from steplab.core.errors import InputError
from steplab.store.store import Store
from steplab.track.dashboard import build_report
from steplab.track.publish.command import comment_body, publish, read_issue, read_token
from steplab.track.publish.github import DEFAULT_API, GitHub, GitHubUnavailable, api_address
from steplab.ui.layout import printable


@click.command("publish")
@click.argument("run", required=False)
@click.option(
    "--issue",
    "--pr",
    metavar="WHERE",
    help="The issue or pull request: OWNER/NAME#12, its URL, or its number.",
)
@click.option(
    "--repo",
    envvar="GITHUB_REPOSITORY",
    metavar="OWNER/NAME",
    help="The repository, if --issue is only a number (default: GITHUB_REPOSITORY).",
)
@click.option(
    "--charts-url",
    metavar="URL",
    help="The URL at which you host the folder that `report` wrote, so that the comment can show "
    "its charts. {run} is replaced by the run's id.",
)
@click.option(
    "--api-url",
    envvar="GITHUB_API_URL",
    default=DEFAULT_API,
    metavar="URL",
    help="The API's URL, for GitHub Enterprise (default: GITHUB_API_URL, else github.com's).",
)
@click.option(
    "--max-wait",
    type=click.IntRange(0, 86_400),
    default=300,
    metavar="SECONDS",
    help="The longest total wait for rate limits and retries (default 300).",
)
@click.option("--dry-run", is_flag=True, help="Print the comment, and send nothing.")
@last_option
@output.store_option
@output.json_option
def command(
    run: str | None,
    issue: str | None,
    repo: str | None,
    charts_url: str | None,
    api_url: str,
    max_wait: int,
    dry_run: bool,
    last: int,
    store: Path,
    as_json: bool,
) -> int:
    """Post a run's report (by default the latest run's) to a GitHub issue or pull request.

    Publishing the same run again updates its comment. The token is read from GITHUB_TOKEN or
    GH_TOKEN.
    """
    api = api_address(api_url)
    if issue is None and not dry_run:
        raise InputError("say where to post, as in --issue OWNER/NAME#12")
    target = None if issue is None else read_issue(issue, repo, api)
    token = "" if dry_run else read_token()
    with Store(store, notice=output.notice) as stored:
        report = build_report(stored, stored.run(run), last)
    body = comment_body(report, charts_url)
    if dry_run or target is None:
        _print(as_json, body, run=report.run, action="planned", url=None, body=body)
        return 0
    try:
        with GitHub(api, token, max_wait, output.notice) as github:
            posted = publish(github, target, report.run, body)
    except GitHubUnavailable as failure:
        output.notice(f"steplab: {failure}")
        return 1
    said = printable(f"{posted.action} {posted.url or target}")
    _print(as_json, said, run=report.run, action=posted.action, url=posted.url)
    return 0


def _print(as_json: bool, text: str, **document: object) -> None:
    if as_json:
        output.print_json(document)
    else:
        click.echo(text)
