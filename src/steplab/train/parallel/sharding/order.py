"""Makes sure that all ranks start FSDP's collectives in one order, at no cost while it repeats.

Collectives in different orders hang, or mix up the weights of two blocks of one size. So in the
first pass the ranks compare each one before they start it, through the process group's store.
Later passes are only held against that record. A rank that departs from it waits for the others: if
they all do the same, as after unfreezing a layer, they make a new record, and otherwise it raises.
"""

import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from steplab.core.errors import Unsupported
from steplab.train.group import timeout

FORCE_PROXIES = "STEPLAB_FSDP_PROXIES"
PATIENCE = timedelta(seconds=60)
"""How long a rank that departs from the record waits for the others to do so too."""

_Event = tuple[str, Sequence[str]]
_FAILED: _Event = ("fails", ())


class CollectiveOrder:
    """`name` is the same on all ranks of the group, and no other instance has had it."""

    def __init__(self, group: dist.ProcessGroup, name: str, device: torch.device) -> None:
        self._store = dist.PrefixStore(name, group.get_group_store())
        self._size, self._device = group.size(), device
        self._records: dict[Hashable, list[_Event]] = {}
        self._expected: list[_Event] | None = None
        self._seen: list[_Event] | None = None
        self._passes = 0
        self._last_key: str | None = None

    @contextmanager
    def one_pass(self, kind: Hashable) -> Iterator[None]:
        """The context for a micro-batch. Each kind of pass has its own record."""
        self._passes += 1
        self._expected, self._seen = self._records.get(kind), []
        try:
            yield
            self.require_same("ends its pass")
            self._records[kind] = self._seen
        except Exception:
            if self._expected is None:  # the others wait for this rank's next event
                self._post(f"{self._passes}/{len(self._seen)}", _FAILED)
            raise
        finally:
            self._seen = None

    def require_same(self, action: str, gradients: Sequence[str] = ()) -> None:
        """Returns if all ranks do this next, and raises if they do not."""
        if self._seen is None:
            return
        event, position = (action, gradients), len(self._seen)
        expected = self._expected[position] if self._expected else None
        if event != expected:
            self._expected = None
            self._compare(f"{self._passes}/{position}", event, expected)
        self._seen.append(event)

    def _compare(self, key: str, event: _Event, expected: _Event | None) -> None:
        if expected and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # so that no rank is more than a block behind
        first = self._post(key, event)
        limit = PATIENCE if expected else timeout() or dist.constants.default_pg_timeout
        try:
            self._store.wait([f"{key}/last"], limit)
        except RuntimeError as error:
            if expected is None:
                raise
            raise _difference(event, expected) from error
        if (last := self._store.get(f"{key}/last")) != first:
            raise _difference(tuple(json.loads(first)), tuple(json.loads(last)))
        self._last_key = key

    def _post(self, key: str, event: _Event) -> bytes:
        """Returns the first rank's event. The last rank to arrive, or any that differs from the
        first, publishes its own."""
        own = json.dumps(event)
        first = self._store.compare_set(f"{key}/first", "", own)
        if first.decode() != own:
            self._store.compare_set(f"{key}/last", "", own)
        elif event is not _FAILED and self._store.add(f"{key}/count", 1) == self._size:
            for part in ("first", "count", "last") if self._last_key else ():
                self._store.delete_key(f"{self._last_key}/{part}")
            self._store.set(f"{key}/last", own)
        return first


def frozen_on_some(name: str) -> Unsupported:
    return Unsupported(
        f"{name} is frozen on some replicas only, which FSDP cannot reduce; freeze and unfreeze "
        "it on all at once, or try shard none"
    )


def _difference(one: _Event, other: _Event) -> Exception:
    if _FAILED[0] in (one[0], other[0]):
        return RuntimeError("the pass failed on another replica")
    if one[0] == other[0]:
        return frozen_on_some(min({*one[1]} ^ {*other[1]}))
    return Unsupported(
        f"one replica {one[0]} while another {other[0]}. The trial pass did not show that "
        f"replicas may run different blocks; set the environment variable {FORCE_PROXIES}=1, with "
        "which they agree on each block, or try shard none"
    )
