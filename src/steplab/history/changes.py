"""What changed in a history."""

from pathlib import Path

from steplab.history.detection import MIN_EFFECT
from steplab.history.series import History
from steplab.spec.changes import Change
from steplab.store.store import Store


def changes(
    store: Store, history: History, min_effect: float = MIN_EFFECT, repository: Path | None = None
) -> list[Change]:
    """Every change of the history: those that fail the job first, then the latest first."""
    return []
