"""Rewrites the invalid JSON that the profiler writes as the JSON that it meant.

The profiler pastes names and values into its output unescaped. So a quote closes a string only
where what follows could follow a string. Valid JSON keeps its meaning. Unlike general JSON repair
libraries, this never adds a bracket: a value that is cut off is lost, not read as a shorter one.
"""

import json
import re

MAX_DEPTH = 64
MAX_VALUES = 500_000  # repairing is slow, and no event has nearly so many

_ESCAPE = (
    rb'\\(?:["\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    rb"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_STRING = rb'"(?:[^"\\\x00-\x1f]++|%s)*+"' % _ESCAPE
_LITERAL = rb"(?:-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d++)?|true|false|null)"
_SPACE = rb"[ \t\r\n]*+"
_KEY = rb"%s%s:" % (_STRING, _SPACE)
_CLOSER = rb"\s*+(?:[,}\]{]|\Z)"
_AFTER_MEMBER = rb"(?=[\s,]*+(?:%s|\}%s))" % (_KEY, _CLOSER)
_AFTER_ITEM = rb'(?=\s*+(?:,\s*+(?:["\[{\]]|%s\s*+[,\]]|N/A)|\]%s))' % (_LITERAL, _CLOSER)

NEXT_OBJECT = re.compile(rb',\s*+(?=\{\s*+"\w++"\s*+:)')
_GAP = re.compile(rb"[ \t\r\n,]*+")
_KEY_HERE = re.compile(_KEY + _SPACE)
_LOOSE_KEY = re.compile(rb'"([^\n]{0,200}?)"\s*+:\s*+')
# Most of a faulty event is valid, and is copied in one match.
_VALID_MEMBERS = re.compile(
    rb"(?:%s%s(?:%s|%s)%s,%s(?=%s))++" % (_KEY, _SPACE, _STRING, _LITERAL, _SPACE, _SPACE, _KEY)
)
_VALID_STRING = {
    b"{": re.compile(_STRING + _AFTER_MEMBER),
    b"[": re.compile(_STRING + _AFTER_ITEM),
}
_STRING_END = {b"{": re.compile(b'"' + _AFTER_MEMBER), b"[": re.compile(b'"' + _AFTER_ITEM)}
_BARE = re.compile(rb'[^,\[\]{}"\n]*+')
_IS_LITERAL = re.compile(_LITERAL)
_VALID_ESCAPES = re.compile(rb"(?:[^\\]++|%s)*+" % _ESCAPE)
_UNESCAPED = re.compile(rb'(\\.)|["\x00-\x1f]', re.DOTALL)
_CLOSES = {b"{": b"}", b"[": b"]"}


class BeyondRepair(Exception):
    pass


class JsonRepairer:
    """Repairs the object or list that starts at `at`, and leaves `at` just after it."""

    def __init__(self, text: bytes, at: int = 0) -> None:
        self.text, self.at = text, at
        self.faults: set[str] = set()
        self._values = 0

    def repaired(self) -> bytes:
        """Valid JSON. Raises BeyondRepair."""
        if self._next() not in _CLOSES:
            raise BeyondRepair
        result = self._container(1)
        valid = result.decode(errors="replace").encode()
        if valid != result:
            self.faults.add("invalid UTF-8")
        return valid

    def _next(self) -> bytes:
        return self.text[self.at : self.at + 1]

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self.text, self.at)
        if match is None:
            return b""
        self.at = match.end()
        return match[0]

    def _container(self, depth: int) -> bytes:
        if depth > MAX_DEPTH:
            raise BeyondRepair
        opener = self._next()
        self.at += 1
        parts: list[bytes] = []
        while True:
            commas = self._take(_GAP).count(b",")
            closed = self._next() == _CLOSES[opener]
            if commas != (bool(parts) and not closed):
                self.faults.add("misplaced commas")
            if closed:
                self.at += 1
                return opener + b",".join(parts) + _CLOSES[opener]
            key = self._take(_VALID_MEMBERS) + self._key() if opener == b"{" else b""
            parts.append(key + self._value(opener, depth))

    def _key(self) -> bytes:
        if key := self._take(_KEY_HERE):
            return key
        match = _LOOSE_KEY.match(self.text, self.at)
        if match is None:
            raise BeyondRepair
        self.at = match.end()
        return self._escaped(match[1]) + b":"

    def _value(self, within: bytes, depth: int) -> bytes:
        self._values += 1
        if self._values > MAX_VALUES:
            raise BeyondRepair
        first = self._next()
        if first in _CLOSES:
            return self._container(depth + 1)
        if first == b'"':
            return self._take(_VALID_STRING[within]) or self._faulty_string(within)
        word = self._take(_BARE)
        if not word and within == b"[":
            raise BeyondRepair
        if _IS_LITERAL.fullmatch(word := word.strip(b" \t\r")):
            return word
        self.faults.add("bare words such as N/A")
        return json.dumps(word.decode(errors="replace")).encode()

    def _faulty_string(self, within: bytes) -> bytes:
        end = _STRING_END[within].search(self.text, self.at + 1)
        if end is None or NEXT_OBJECT.search(self.text, self.at, end.start()):
            raise BeyondRepair  # rather than take the next event for a part of the string
        inside, self.at = self.text[self.at + 1 : end.start()], end.end()
        return self._escaped(inside)

    def _escaped(self, inside: bytes) -> bytes:
        if not _VALID_ESCAPES.fullmatch(inside):
            # One stray backslash means that none is an escape: in C:\Users\new, \n is no newline.
            self.faults.add("unescaped backslashes")
            inside = inside.replace(b"\\", b"\\\\")
        return b'"%s"' % _UNESCAPED.sub(self._escape, inside)

    def _escape(self, match: re.Match[bytes]) -> bytes:
        if match[1]:
            return match[1]
        self.faults.add("unescaped quotes" if match[0] == b'"' else "control characters")
        return b"\\u%04x" % match[0][0]
