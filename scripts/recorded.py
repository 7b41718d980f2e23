"""Recordings of the steps that public tables timed, made once and kept in the temporary folder."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from steplab.predict.recorded_step import Recording

CACHE = Path(tempfile.gettempdir()) / "steplab-validation"
"""Delete it after a change to the recorder."""


def recorded(workload: str, **keys: Any) -> Recording:
    """As `steplab predict` records it for a GPU. Keywords are setup keys, and `arg`."""
    digest = hashlib.sha256(json.dumps([workload, keys], sort_keys=True).encode()).hexdigest()
    path = CACHE / f"{digest[:20]}.json"
    if not path.exists():
        from steplab.predict.recording import record

        content = msgspec.json.encode(record(workload, "cuda", **keys))
        CACHE.mkdir(exist_ok=True)
        path.with_suffix(".part").write_bytes(content)
        path.with_suffix(".part").replace(path)
    return msgspec.json.decode(path.read_bytes(), type=Recording)
