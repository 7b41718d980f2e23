"""The versions of torch that steplab is tested on. It relies on private APIs, which may change."""

import logging
from functools import cache

TESTED = ("2.11", "2.14", "2.16")


@cache
def warn_if_untested(version: str) -> None:
    """Once in a process. Unless a script has set up logging, it is one line on standard error."""
    if ".".join(version.split(".")[:2]) not in TESTED:
        logging.getLogger("steplab").warning(
            "steplab has not been tested with torch %s. If something fails or looks wrong, "
            "install a tested version: %s.",
            version,
            ", ".join(TESTED),
        )
