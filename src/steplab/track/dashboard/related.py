"""Finds results for the same case in other runs, such as the check of a benchmarked case."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from steplab.core.case import Case
from steplab.core.errors import InputError
from steplab.core.result import Result
from steplab.sim.hardware.files import builtin_names, load_profile
from steplab.sim.hardware.profile import HardwareProfile, describes_gpu
from steplab.store.series import SeriesCase, same_hardware
from steplab.store.store import Store, StoredRun
from steplab.track.dashboard.cases import ReportCase

_SEARCHED_RUNS = 50
_SEARCHED_NIGHTS = 2


@dataclass(frozen=True)
class RelatedResult:
    run: StoredRun
    result: Result


class RelatedRuns:
    """Searches the latest runs of each command, and reads them only when first needed."""

    def __init__(self, store: Store, run: StoredRun) -> None:
        self._store, self._run = store, run
        self._indexes: dict[tuple[str, bool], dict[str, list[RelatedResult]]] = {}

    def earlier(self, case: ReportCase) -> RelatedResult | None:
        """The case's last result before this one, from the same command."""
        named = getattr(case.result, "hardware", None)
        for each in self._matches(self._run.command, case, before=True):
            same = getattr(each.result, "hardware", None) == named
            if (
                same
                and each.result.against == case.result.against
                and (named or self._on_this_hardware(each))
            ):
                return each
        return None

    def latest(self, command: str, case: ReportCase) -> RelatedResult | None:
        """The case's latest result on this hardware. It must be `ok`, unless it is a check."""
        for each in self._matches(command, case):
            is_usable = each.result.ok or (command == "check" and each.result.status != "skipped")
            if is_usable and _same_hardware(RelatedResult(self._run, case.result), each):
                return each
        return None

    def _on_this_hardware(self, found: RelatedResult) -> bool:
        return same_hardware(found.run.environment.hardware, self._run.environment.hardware)

    def _matches(self, command: str, case: ReportCase, before: bool = False) -> list[RelatedResult]:
        if (command, before) not in self._indexes:
            self._indexes[command, before] = self._index(command, before)
        index = self._indexes[command, before]
        if not index:
            return []
        asked = index.get(_request_key(case.request), [])
        # A case that failed to load was never resolved, so it matches only by its request.
        unresolved = [each for each in asked if not (each.result.ok and case.result.ok)]
        found = index.get(_key(case.request, case.result), []) + unresolved
        return sorted(found, key=lambda each: each.run.started, reverse=True)

    def _index(self, command: str, before: bool) -> dict[str, list[RelatedResult]]:
        rows = self._store.database.rows(
            "SELECT id FROM runs WHERE command = ? AND (NOT ? OR (started, number) < "
            "(SELECT started, number FROM runs WHERE id = ?)) "
            "ORDER BY started DESC, number DESC LIMIT ?",
            command,
            before,
            self._run.id,
            _SEARCHED_NIGHTS if command == "nightly" else _SEARCHED_RUNS,
        )
        index = defaultdict(list)
        for run in (self._store.run(name) for (name,) in rows):
            for record in self._store.records(run):
                for key in (_key(record.request, record.result), _request_key(record.request)):
                    index[key].append(RelatedResult(run, record.result))
        return index


def _key(request: Case, result: Result) -> str:
    """Ignores the baseline, and on a GPU the threads, which a prediction does not have."""
    subject = SeriesCase.of(request, result)
    on_gpu = result.setup.device == "cuda"
    setup = {key: value for key, value in subject.setup.items() if key != "threads" or not on_gpu}
    return replace(subject, setup=setup, against={}).key


def _request_key(request: Case) -> str:
    return request.identity().decode()


def _same_hardware(one: RelatedResult, other: RelatedResult) -> bool:
    """Whether both are for the same hardware. One may be a prediction for a GPU given by name."""
    for named, measured in ((one, other), (other, one)):
        if name := getattr(named.result, "hardware", None):
            profile = _builtin(name)
            gpus = measured.run.environment.hardware.gpus[: measured.result.setup.ranks]
            return bool(profile and gpus and all(describes_gpu(profile, gpu) for gpu in gpus))
    return same_hardware(one.run.environment.hardware, other.run.environment.hardware)


@cache
def _builtin(name: str) -> HardwareProfile | None:
    """None for a hardware profile in a file, which may have changed since the prediction."""
    try:
        return load_profile(name) if name.lower().replace("_", "-") in builtin_names() else None
    except InputError:
        return None
