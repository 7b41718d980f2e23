"""Reads the source around a block's call, for a branch that would leave the block out.

A trial pass shows only the branch that it takes. The other may be taken after a warm-up, or once a
script has set an attribute, and then perhaps by one replica alone.
"""

import ast
import linecache
from collections.abc import Iterable, Sequence
from functools import lru_cache
from inspect import Traceback

_LOOPS = (ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def skipping_line(callers: Iterable[Traceback]) -> Traceback | None:
    """The caller that may go on without calling the block, up to the loop over the blocks.

    `callers` begin with the innermost. Outside a loop, a branch usually chooses a part of the
    model once and for all, as whether to run an encoder.
    """
    found = None
    for caller in callers:
        if not (nodes := _nodes_around(caller)):
            continue
        *around, call = nodes
        scope = next((n for n in reversed(around) if isinstance(n, _LOOPS + _FUNCTIONS)), None)
        if not isinstance(call, ast.Call) or not isinstance(scope, (*_LOOPS, ast.FunctionDef)):
            continue
        if found is None and not _always_calls(scope.body, _callees(call)):
            found = caller
        if isinstance(scope, _LOOPS):
            return found
    return None


def _nodes_around(caller: Traceback) -> list[ast.AST]:
    """From the outermost to the running call. Empty if there is no source."""
    tree, at = _parsed("".join(linecache.getlines(caller.filename))), caller.positions
    if tree is None or at is None:
        return []
    return _path_to(tree, at.end_lineno or 0, at.end_col_offset)


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has changed since it was imported
        return None


def _path_to(node: ast.AST, line: int, column: int | None) -> list[ast.AST]:
    if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (line, column):
        return [node]
    if isinstance(node, ast.stmt) and not node.lineno <= line <= (node.end_lineno or line):
        return []
    paths = (_path_to(child, line, column) for child in ast.iter_child_nodes(node))
    return next(([node, *path] for path in paths if path), [])


def _callees(call: ast.Call) -> set[str]:
    """In `checkpoint(layer, x)`, that is `layer` too."""
    name = ast.unparse(call.func)
    return {name, *map(ast.unparse, call.args[:1] if "checkpoint" in name else ())}


def _always_calls(statements: Sequence[ast.stmt], callees: set[str]) -> bool:
    """Whether every path through the statements makes the call, or raises."""
    return _paths_without_call(statements, callees) == set()


def _paths_without_call(statements: Sequence[ast.stmt], callees: set[str]) -> set[str]:
    """How those paths end: they `leave` the loop's body or the function, or `go on`."""
    ends = set()
    for statement in statements:
        own = _ends_of(statement, callees)
        ends |= own - {"go on"}
        if "go on" not in own:
            return ends
    return ends | {"go on"}


def _ends_of(statement: ast.stmt, callees: set[str]) -> set[str]:
    if isinstance(statement, ast.If):
        branches = (statement.body, statement.orelse)
        return {end for branch in branches for end in _paths_without_call(branch, callees)}
    if isinstance(statement, ast.With | ast.Try):
        return _paths_without_call(statement.body, callees)
    if isinstance(statement, ast.Raise) or _calls(statement, callees):
        return set()
    return {"leave" if isinstance(statement, ast.Continue | ast.Break | ast.Return) else "go on"}


def _calls(node: ast.AST, callees: set[str]) -> bool:
    """Whether it calls one of them, or passes it to a function such as `checkpoint`."""
    if isinstance(node, ast.IfExp):
        return _calls(node.body, callees) and _calls(node.orelse, callees)
    if isinstance(node, ast.Call):
        passed = (ast.unparse(each) for each in (node.func, *node.args[:1]))
        if any({each, each.removesuffix(".__call__")} & callees for each in passed):
            return True
    return any(_calls(child, callees) for child in ast.iter_child_nodes(node))
