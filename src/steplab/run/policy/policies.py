"""Reads policy files, warns of unknown or unused entries, and gives each case its rules."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from steplab.core.case import Case
from steplab.run.cases import names
from steplab.run.cases.selection import Notice
from steplab.run.policy.file import PolicyFile

_MOST_NAMES = 30


class Policy:
    """All the policy files of a run. The constructor reads them, and may raise InputError."""

    def __init__(self, files: Sequence[str], *, fast: bool) -> None:
        self._files = [PolicyFile(name) for name in dict.fromkeys(files)]
        self._fast = fast

    def review(
        self, cases: Sequence[Case], notice: Notice, checking: bool, pytorch_rule: bool
    ) -> None:
        in_use = {name for case in cases for name in _spellings(case)}
        for file in self._files:
            for remark in file.remarks(checking=checking, pytorch_rule=pytorch_rule):
                notice(remark)
            for remark in _unknown_names(file, in_use):
                notice(remark)

    def with_rules(self, case: Case) -> Case:
        """The case with the rules that name its model."""
        rules = tuple(
            rule
            for file in self._files
            for name in _spellings(case)
            for rule in file.rules.get(name, ())
            if self._fast or rule.key != "slow"
        )
        return replace(case, standing=replace(case.standing, rules=rules))


def _spellings(case: Case) -> list[str]:
    return list(dict.fromkeys((names.bare(case.workload), case.workload)))


def _unknown_names(file: PolicyFile, in_use: set[str]) -> Iterator[str]:
    unknown = [n for n in file.places if n not in in_use and not names.is_known(names.bare(n))]
    without_guess = []
    for name in unknown[:_MOST_NAMES]:
        if guess := names.near_match(name):
            yield f"{file.places[name]}: unknown model {name!r}; did you mean {guess!r}?"
        else:
            without_guess.append(name[:80])
    if len(unknown) > _MOST_NAMES:
        without_guess.append(f"{len(unknown) - _MOST_NAMES:,} more")
    if without_guess:
        yield f"{file.name}: unknown models: {', '.join(without_guess)}"
