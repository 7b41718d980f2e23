"""Writes a report's page, Markdown and charts."""

import os
from contextlib import suppress
from pathlib import Path

from steplab.core.errors import InputError
from steplab.store.store import Store, StoredRun
from steplab.track.dashboard.build import LAST, build_report
from steplab.track.dashboard.content import Report
from steplab.track.dashboard.markdown import PAGE, to_markdown
from steplab.track.dashboard.page import to_html
from steplab.track.dashboard.png import to_png
from steplab.track.dashboard.png_files import png_files, slug

MARKDOWN = "report.md"
_KEPT_PAGES = 30


def write_report(
    store: Store,
    run: StoredRun | str | None = None,
    output: Path | None = None,
    *,
    last: int = LAST,
) -> Path:
    """Writes the report of a run, by default the latest, and returns the path of its page.

    `output` is a folder for the page, Markdown and PNG charts (by default `reports/RUN` in the
    store), or a file ending in `.html` or `.md` for that alone. `last` is how many runs the charts
    show. Raises InputError.
    """
    run = run if isinstance(run, StoredRun) else store.run(run)
    report = build_report(store, run, last)
    target = output.expanduser() if output else store.folder / "reports" / slug(run.id)
    if target.suffix.lower() in (".html", ".htm"):
        return _write(target, to_html(report).encode())
    if target.suffix.lower() == ".md":
        return _write(target, to_markdown(report, None).encode())
    page = _write_all(report, target)
    if output is None:
        _prune_and_link(
            target, is_latest=store.run(command=run.command).id == run.id, command=run.command
        )
    return page


def _write_all(report: Report, folder: Path) -> Path:
    page = _write(folder / PAGE, to_html(report).encode())
    _write(folder / MARKDOWN, to_markdown(report).encode())
    for png in png_files(report):
        _write(folder / png.file, to_png(png.group))
    return page


def _write(path: Path, data: bytes) -> Path:
    """Writes atomically, so that a browser never reads half a file."""
    fresh = path.with_name(f".steplab-{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh.write_bytes(data)
        return fresh.replace(path)
    except OSError as error:
        with suppress(OSError):
            fresh.unlink()
        cause = "its folder is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write {path}: {cause}") from None


def _prune_and_link(folder: Path, is_latest: bool, command: str) -> None:
    """Deletes old pages, which each hold the whole history, and updates the `latest-` link."""
    with suppress(OSError):
        pages = [page for page in folder.parent.glob(f"*/{PAGE}") if not page.parent.is_symlink()]
        for page in sorted(pages, key=lambda page: page.stat().st_mtime)[:-_KEPT_PAGES]:
            page.unlink()
    with suppress(OSError):  # a file system without links
        if is_latest:
            link = folder.with_name(f"latest-{command}")
            link.unlink(missing_ok=True)
            link.symlink_to(folder.name)
