"""One policy file, as the rules that it gives each model."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from steplab.core.errors import InputError
from steplab.core.keys import at
from steplab.core.model_rules import PolicyRule
from steplab.run.policy.document import PolicyDocument, is_null
from steplab.run.policy.keys import KEYS, KEYS_OF, NUMBERS, SECTIONS, why_no_effect

_MOST_UNKNOWN_KEYS = 20


class PolicyFile:
    """The constructor reads the file, and raises InputError if it is malformed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rules: dict[str, list[PolicyRule]] = {}
        """The rules for each model, by its name."""
        self.places: dict[str, str] = {}
        """Where each model is first named."""
        self._document = PolicyDocument(name)
        self._unknown: list[str] = []
        root = self._document.root
        self._keys = {} if root is None else dict(self._section("", root))
        if self._unknown and not self._keys:
            raise InputError(f"{self._unknown[0]} It has none of a policy's keys.")
        self.kinds = _kinds(name, set(self._keys))
        for key, node in self._keys.items():
            self._add(key, node)

    def remarks(self, *, checking: bool, pytorch_rule: bool) -> Iterator[str]:
        """Warnings about keys that are unknown, or that have no effect in this run."""
        yield from self._unknown[:_MOST_UNKNOWN_KEYS]
        if (more := len(self._unknown) - _MOST_UNKNOWN_KEYS) > 0:
            yield f"{self.name} has {more:,} more unknown keys"
        if not self._keys:
            yield f"{self.name} has no rules"
        unused: dict[str, list[str]] = defaultdict(list)
        for key in self._keys:
            if why := why_no_effect(key, self.kinds, checking=checking, pytorch_rule=pytorch_rule):
                unused[why].append(key)
        if unused:
            groups = (f"{', '.join(keys)} ({why})" for why, keys in unused.items())
            yield f"{self.name}: no effect here: {'; '.join(groups)}"

    def _section(self, section: str, node: Node) -> Iterator[tuple[str, Node]]:
        if _is_empty(node):
            return
        if not isinstance(node, MappingNode):
            prefix = f"{section}." if section else ""
            example = min(key for key in KEYS if key.startswith(prefix)) if section else "skip"
            wanted = f"keys such as {example.removeprefix(prefix).partition('.')[0]!r}"
            raise self._wrong_shape(section or "a policy", wanted, node)
        for name, value in self._document.items(node):
            key = f"{section}.{name.value}" if section else name.value
            # tolerance.freezing is a list in timm's file and a section in TorchBench's.
            if key in SECTIONS and (key not in KEYS or isinstance(value, MappingNode)):
                yield from self._section(key, value)
            elif key in KEYS:
                yield key, value
            else:
                place, guess = self._document.place(name), _nearest_key(key)
                self._unknown.append(f"{place}: unknown key {key!r}; did you mean {guess!r}?")

    def _add(self, key: str, node: Node) -> None:
        owners = tuple(kind for kind, keys in KEYS_OF.items() if key in keys)
        kinds = tuple(kind for kind in self.kinds if kind in owners) or owners
        entries = self._numbers(key, node) if key in NUMBERS else self._names(key, node)
        for name, value in entries:
            model, rule = name.value.strip(), PolicyRule(self.name, key, kinds, value)
            self.places.setdefault(model, self._document.place(name))
            if rule not in self.rules.setdefault(model, []):
                self.rules[model].append(rule)

    def _names(self, key: str, node: Node) -> Iterator[tuple[Node, None]]:
        if not isinstance(node, SequenceNode) and not _is_empty(node):
            raise self._wrong_shape(key, "a list of names, each as '- name'", node)
        waiting = [node]
        while waiting:
            item = waiting.pop()
            if isinstance(item, SequenceNode):
                waiting += reversed(item.value)
            elif _is_empty(item):
                continue
            elif isinstance(item, ScalarNode):
                yield item, None
            else:
                raise self._wrong_shape(key, "names alone", item)

    def _numbers(self, key: str, node: Node) -> Iterator[tuple[Node, float]]:
        if _is_empty(node):
            return
        if not isinstance(node, MappingNode):
            raise self._wrong_shape(key, "lines of 'name: number'", node)
        for name, value in self._document.items(node):
            if not isinstance(value, ScalarNode):
                raise self._wrong_shape(f"{key}.{name.value}", "a number", value)
            if not is_null(value):
                with at(f"{self._document.place(value)}: {key}.{name.value}"):
                    yield name, NUMBERS[key](value.value)

    def _wrong_shape(self, what: str, wanted: str, node: Node) -> InputError:
        shapes: dict[type, str] = {MappingNode: "keys", SequenceNode: "a list"}
        found = shapes.get(type(node)) or repr(node.value[:40])
        return self._document.error(node, f"{what} holds {wanted}, not {found}")


def _is_empty(node: Node) -> bool:
    return is_null(node) or not node.value


def _nearest_key(key: str) -> str:
    valid = sorted(KEYS | SECTIONS)
    misplaced = [path for path in valid if path.endswith("." + key.rpartition(".")[2])]
    return difflib.get_close_matches(key.lower()[:100], misplaced or valid, n=1, cutoff=0)[0]


def _kinds(name: str, keys: set[str]) -> tuple[str, ...]:
    """The suites that the file may belong to: the one in its name, else those its keys fit best."""
    named = tuple(kind for kind in KEYS_OF if kind in Path(name).name.lower())
    if len(named) == 1:
        return named
    fits = {kind: len(keys & own) for kind, own in KEYS_OF.items()}
    return tuple(kind for kind, fit in fits.items() if fit == max(fits.values()))
