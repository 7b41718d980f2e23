"""One bisection: confirm both ends, search, and confirm what was found."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from steplab.bench import BENCH
from steplab.check import CHECK
from steplab.core.errors import CaseFailed, InputError
from steplab.run.cases.request import Request
from steplab.run.cases.resolver import Resolver
from steplab.run.command import RunObserver, what_is_lacking
from steplab.run.processes.launcher import Launcher
from steplab.run.tasks import Task
from steplab.track.bisect.commit_tests import CommitOutcome, CommitRunner, FailureTest, SlowdownTest
from steplab.track.bisect.result import Bisection, CommitVerdict
from steplab.track.bisect.scratch import ScratchCheckouts, carried_path, file_of
from steplab.track.bisect.search import BisectSearch, CommitRange
from steplab.track.bisect.target import BisectOptions, BisectTarget, read_question
from steplab.ui.numbers import plural

_MOST_FILES = 100
_MOST_OF_IT = 0.7  # of the slowdown, in logarithms


class _Unconfirmed(Exception):
    """The premise does not hold."""


def bisect(request: Request, options: BisectOptions, observer: RunObserver) -> Bisection:
    """Raises InputError."""
    question = read_question(request, options, observer.notice)
    result = Bisection(workload=question.case.workload, good=question.good, bad=question.bad)

    def note(text: str) -> None:
        if text not in result.notes:
            result.notes.append(text)

    options, carried = question.options, list(_carried(question, note))
    if question.repository.is_dirty():
        note("only commits were tested, without the edits in the work tree")
    with (
        tempfile.TemporaryDirectory(prefix="steplab-bisect-", ignore_cleanup_errors=True) as folder,
        Launcher() as launcher,
    ):
        build = options.build, options.build_timeout
        scratch = ScratchCheckouts(
            Path(folder), question.repository, launcher, *build, carried, note
        )
        try:
            observer.doing(f"preparing the good commit {question.good[:10]}")
            rig = _rig(question, scratch, request.objects)
            _Bisector(question, rig, result, observer.doing, note).run()
        except _Unconfirmed as error:
            result.reason = str(error)
    return result


def _carried(question: BisectTarget, note: Callable[[str], None]) -> Iterator[Path]:
    """What every commit gets from the work tree: a workload may be newer than the good commit."""
    repository, case = question.repository, question.case
    given = [carried_path(repository.root, path) for path in question.options.carry]
    yield from given
    for name in (case.loads, case.setup.compile):
        file = file_of(name)
        if file and file.is_file() and file.is_relative_to(repository.root):
            path = file.relative_to(repository.root)
            if any(map(path.is_relative_to, given)):
                continue
            if not all(repository.has(end, path) for end in (question.good, question.bad)):
                note(f"{path} is not in both commits, so all got the work tree's")
                yield path


def _rig(
    question: BisectTarget, scratch: ScratchCheckouts, objects: Mapping[str, bytes]
) -> CommitRunner:
    controls, symptom = question.controls, question.options.symptom
    try:
        task = _task(question, scratch, objects)
    except CaseFailed as failure:
        reason = scratch.plain(failure.reason, question.case)
        if failure.status in ("skipped", "unsupported"):
            raise InputError(f"the case cannot run here: {reason}") from None
        raise _not_good(question.good, reason) from None
    except InputError as error:
        reason = scratch.plain(str(error), question.case)
        raise InputError(f"at the good commit {question.good[:10]}: {reason}") from None
    return CommitRunner(
        scratch, task, controls, controls.steps if symptom == "wrong" else None, objects
    )


def _task(question: BisectTarget, scratch: ScratchCheckouts, objects: Mapping[str, bytes]) -> Task:
    """Resolved at the good commit, but with the user's own paths. Raises CaseFailed."""
    case, controls = question.case, question.controls
    checkout = scratch.checkout(question.good)
    command = CHECK if question.options.symptom == "wrong" else BENCH
    module = command.job.partition(":")[0]
    resolver = Resolver(checkout.launcher, module, objects, scratch.log, controls)
    # Asked twice, it has the server keep the workload's libraries, as for a sweep.
    (task,) = resolver.tasks([(checkout.case(case), question.matrix)] * 2)
    if task.failure:
        raise task.failure
    if lack := what_is_lacking(task.case, task.environment, command, controls):
        raise CaseFailed("skipped", lack)
    setup = replace(task.case.setup, compile=case.setup.compile, env=case.setup.env)
    resolved = replace(task.case, setup=setup, source=case.source, arg=case.arg)
    return Task("", case, resolved, None, task.environment, None, task.tolerance, task.notes)


def _not_good(commit: str, reason: str) -> _Unconfirmed:
    lacking = any(word in reason for word in ("FileNotFound", "ModuleNotFound", "No such file"))
    hint = "; what git does not track needs --carry or --build" * lacking
    return _Unconfirmed(f"the good commit {commit[:10]} is not good: {reason}{hint}")


class _Bisector:
    """Fills in the result."""

    def __init__(
        self,
        question: BisectTarget,
        rig: CommitRunner,
        result: Bisection,
        doing: Callable[[str], None],
        note: Callable[[str], None],
    ) -> None:
        self._question, self._repository, self._rig = question, question.repository, rig
        self._result, self._doing, self._note = result, doing, note
        self._span = CommitRange(question.good, question.bad, False)
        self._slowness = SlowdownTest(rig, question.options.min_effect, doing)
        self._breakage: FailureTest | None = None

    def run(self) -> None:
        good, bad = self._question.good, self._question.bad
        self._doing(f"confirming that {good[:10]} is good and {bad[:10]} is bad")
        self._confirm(good, bad)
        base = self._repository.merge_base(good, bad) or good
        if base != good and self._test(base, good) != "good":
            raise _Unconfirmed(
                f"the good commit is no ancestor of the bad one, and their common ancestor "
                f"{base[:10]} is not good: {self._result.tested[-1].reason}"
            )
        try:
            span = BisectSearch(self._repository, self._test, self._narrowed, self._note).run(
                base, bad
            )
        except KeyboardInterrupt:
            span = self._span
            self._doing(f"to go on from here: --good {span.good[:10]} --bad {span.bad[:10]}")
            raise
        self._conclude(span, self._verified(span))

    def _confirm(self, good: str, bad: str) -> None:
        """Also finds the symptom, if none was named."""
        rig, symptom = self._rig, self._question.options.symptom
        if symptom != "slow":
            probe, seen = self._look_at(bad, symptom)
            if not seen.ok:
                before = probe(good)
                if before.ok or symptom or probe == rig.run:
                    self._take_breakage(probe, before, seen)
                    return
                self._note(f"neither commit passes its check ({before.status}, {seen.status})")
            elif symptom:
                raise _Unconfirmed(f"the bad commit {bad[:10]} is not bad: it {seen.reason}")
        self._confirm_slowness(good, bad)

    def _look_at(
        self, bad: str, symptom: str | None
    ) -> tuple[Callable[[str], CommitOutcome], CommitOutcome]:
        """The cheapest way to see a fault, and what it shows."""
        rig = self._rig
        if symptom != "wrong" and not (ran := rig.run(bad)).ok:
            return rig.run, ran
        return rig.check, rig.check(bad)

    def _take_breakage(
        self, probe: Callable[[str], CommitOutcome], before: CommitOutcome, seen: CommitOutcome
    ) -> None:
        good, bad = self._question.good, self._question.bad
        if self._question.options.symptom == "wrong" and seen.status != "wrong":
            raise _Unconfirmed(
                f"the bad commit {bad[:10]} is not wrong but {seen.status}: {seen.reason}; "
                "see --for fail"
            )
        self._result.symptom = "wrong" if seen.status == "wrong" else "fail"
        self._breakage = FailureTest(probe, seen)
        self._record(self._breakage.finding(good, before))
        if not before.ok:
            raise _not_good(good, before.reason)
        self._record(self._breakage.finding(bad, seen))

    def _confirm_slowness(self, good: str, bad: str) -> None:
        if not (ran := self._rig.run(good)).ok:
            raise _not_good(good, ran.reason)
        found = self._record(self._slowness.is_slower(bad, good))
        if found.ratio is None:
            raise _Unconfirmed(
                f"the bad commit {bad[:10]} cannot be timed: {found.reason}; see --for fail"
            )
        if found.verdict != "bad":
            least = f"{self._question.options.min_effect * 100:g}%"
            how = "is not bad" if found.verdict == "good" else f"is not clearly {least} slower"
            raise _Unconfirmed(f"the bad commit {bad[:10]} {how}: it takes {found.reason}")
        self._result.symptom, self._slowness.slowdown = "slow", found.ratio

    def _narrowed(self, span: CommitRange, count: int) -> None:
        self._span = span
        tests = plural(math.ceil(math.log2(count)), "test")
        self._doing(f"{plural(count, 'commit')} left, about {tests}")

    def _test(self, commit: str, against: str) -> str:
        if self._breakage is None and commit == against:
            return "good"
        if not (found := self._known(commit, against)):
            self._rig.scratch.keep_only({commit, against, self._question.good, *self._span[:2]})
            judge = self._breakage or self._slowness
            found = self._record(judge.test(commit, against))
        return found.verdict

    def _known(self, commit: str, against: str) -> CommitVerdict | None:
        own = (each for each in self._result.tested if each.commit == commit)
        return next((each for each in own if each.against in (None, against)), None)

    def _record(self, found: CommitVerdict) -> CommitVerdict:
        self._result.tested.append(found)
        self._doing(f"{found.verdict}: {self._repository.revision(found.commit)}: {found.reason}")
        return found

    def _verified(self, span: CommitRange) -> CommitVerdict:
        """Chance leads a search to some commit too, so its two neighbours are tested afresh."""
        if self._result.symptom == "wrong":  # a check repeats whatever it finds by itself
            found = self._known(span.bad, span.good)
            assert found is not None
            return found
        self._doing(f"confirming {span.bad[:10]} against {span.good[:10]}")
        if self._breakage is None:
            found = self._record(self._slowness.is_slower(span.bad, span.good))
            if found.verdict != "bad":
                raise _Unconfirmed(
                    f"the search led to {span.bad[:10]}, which is not clearly slower "
                    f"({found.reason}): the slowdown is gradual, or the machine too noisy"
                )
            return found
        before, found = (self._record(self._breakage.test(each)) for each in span[:2])
        if (before.verdict, found.verdict) != ("good", "bad"):
            raise _Unconfirmed(
                f"the failure comes and goes: {span.good[:10]} and {span.bad[:10]} gave other "
                "results when they were run again"
            )
        return found

    def _conclude(self, span: CommitRange, found: CommitVerdict) -> None:
        result, repository = self._result, self._repository
        result.status, result.reason = "found" if span.clear else "range", found.reason
        result.ratio, result.ratio_ci = found.ratio, found.ratio_ci
        whole = self._slowness.slowdown
        if found.ratio and found.ratio_ci and found.ratio < whole**_MOST_OF_IT:
            self._note(
                f"the whole slowdown is {whole:.3f}×; bisect before and after it for the rest"
            )
        if not span.clear:
            result.candidates = repository.revisions(f"{span.good}..{span.bad}")
            return
        result.first_bad = repository.revision(span.bad)
        result.candidates = [result.first_bad]
        changed = repository.changed(span.good, span.bad)
        result.files = list(changed)[:_MOST_FILES]
        for path in filter(changed.get, changed):
            self._note(f"it moves the submodule {path}, which --repo can bisect in turn")
        if len(repository.parents(span.bad)) > 1:
            self._note("it is a merge, and no commit of its branch was found bad by itself")
