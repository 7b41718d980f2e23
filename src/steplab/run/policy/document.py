"""Parses a policy file into YAML nodes.

Unlike `yaml.safe_load`, nodes keep their line numbers for messages, show duplicate keys, and let us
measure aliases before they are expanded.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from steplab.core.errors import InputError
from steplab.readers.text import read_text
from steplab.run.policy.keys import KEYS, NUMBERS, SECTIONS

MAX_CHARACTERS = 500_000
MAX_ENTRIES = 100_000
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge"}
_KEY_LINE = re.compile(r"( *)([\w./-]+) *:(?: +([^#\s]*).*)?")


class PolicyDocument:
    """The constructor raises InputError, with the line, unless the file is plain, small YAML."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Text pasted from a web page is indented with no-break spaces.
        text = read_text(Path(name).expanduser()).replace("\u00a0", " ")
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{name} is too long for a policy: over {MAX_CHARACTERS:,} characters")
        lines = ["" if line.startswith("```") else line.rstrip() for line in text.split("\n")]
        self._check_indentation(lines)
        self.root = self._compose(lines)
        self._sizes: dict[int, int | None] = {}
        if self.root is not None:
            self._size(self.root, 0)

    def place(self, node: Node) -> str:
        return f"{self.name}, line {node.start_mark.line + 1}"

    def error(self, node: Node, message: str) -> InputError:
        return InputError(f"{self.place(node)}: {message}")

    def items(self, mapping: Node) -> list[tuple[Node, Node]]:
        """Keys and values, with those that `<<` merges in."""
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in mapping.value:
            if key.tag != f"{_TAG}merge":
                merged[key.value] = key, value
                continue
            for other in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(other, MappingNode):
                    raise self.error(key, "<< merges keys, so it needs an alias of a mapping")
                merged = {pair[0].value: pair for pair in self.items(other)} | merged
        return list(merged.values())

    def _compose(self, lines: list[str]) -> Node | None:
        try:
            return yaml.compose("\n".join(lines), Loader=yaml.SafeLoader)
        except RecursionError:
            raise InputError(f"{self.name} is nested too deeply") from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            number = min(mark.line if mark else 0, len(lines) - 1)
            problem = ", ".join(filter(None, (error.context, error.problem)))
            if "\t" in lines[number].partition("#")[0]:
                problem = "it has a tab; use spaces"
            raise InputError(
                f"{self.name}, line {number + 1} is not valid YAML: {problem}"
            ) from None
        except yaml.reader.ReaderError as error:
            number = "\n".join(lines).count("\n", 0, error.position) + 1
            raise InputError(f"{self.name}, line {number} has a control character") from None
        except (ValueError, OverflowError) as error:  # an escape that is no character
            raise InputError(f"{self.name} is not valid YAML: {error}") from None

    def _size(self, node: Node, depth: int) -> int:
        """Counts the entries as if aliases were expanded, but visits each node only once."""
        if id(node) in self._sizes:
            if (known := self._sizes[id(node)]) is None:
                raise self.error(node, "an alias refers to itself")
            return known
        if depth > MAX_DEPTH:
            raise self.error(node, "this is nested too deeply")
        if node.tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            tag = node.tag.replace(_TAG, "!!")
            raise self.error(node, f"the tag {tag!r} is not allowed; a policy is plain data")
        self._sizes[id(node)] = None
        size = 1 + sum(self._size(child, depth + 1) for child in self._children(node))
        if size > MAX_ENTRIES:
            raise self.error(node, f"with its aliases this expands to over {MAX_ENTRIES:,} entries")
        self._sizes[id(node)] = size
        return size

    def _children(self, node: Node) -> Iterator[Node]:
        if isinstance(node, SequenceNode):
            yield from node.value
        elif isinstance(node, MappingNode):
            first: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    raise self.error(key, "a key must be a name")
                if key.value in first:
                    message = f"duplicate key {key.value!r}; it is also on line {first[key.value]}"
                    raise self.error(key, message)
                first[key.value] = key.start_mark.line + 1
                yield from (key, value)

    def _check_indentation(self, lines: list[str]) -> None:
        """YAML that has lost its indentation often parses wrongly, so check the text."""
        content = [
            (number, _KEY_LINE.fullmatch(line))
            for number, line in enumerate(lines, 1)
            if line and not line.lstrip().startswith("#")
        ]
        for (_, above), (number, below) in itertools.pairwise(content):
            if not above or not below or above[3] or len(below[1]) != len(above[1]):
                continue
            if _belongs_under(above[2], below[2], below[3] or ""):
                raise InputError(
                    f"{self.name}, line {number}: the file has lost its indentation, as pasted "
                    f"text does ({below[2]!r} belongs under {above[2]!r}). PyTorch keeps the "
                    "original in benchmarks/dynamo/ of github.com/pytorch/pytorch; use that file"
                )


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.tag == f"{_TAG}null"


def _belongs_under(upper: str, lower: str, value: str) -> bool:
    if value[:1].isdigit():
        return any(key.endswith(f".{upper}") for key in NUMBERS)
    paths = KEYS | SECTIONS
    homes = [path for path in paths if path.rpartition(".")[2] == upper]
    is_child = any(f"{home}.{lower}" in paths for home in homes)
    return is_child and not any(home.removesuffix(upper) + lower in paths for home in homes)
