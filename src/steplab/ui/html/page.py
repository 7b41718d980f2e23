"""Renders a Jinja template that extends this folder's `page.html`. All values are HTML-escaped."""

from pathlib import Path

import jinja2

from steplab import __version__
from steplab.ui.layout import printable


def render(template: Path, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return printable(environment.get_template(template.name).render(version=__version__, **values))
