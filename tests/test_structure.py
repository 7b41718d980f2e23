"""Imports point one way, private torch APIs stay in their seams, and the manual's links work."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "steplab"
ORDER = [
    "cli",
    "api",
    "flows",
    "report",
    "history",
    "launch",
    "jobs",
    "train",
    "zoo",
    "trace",
    "simulate",
    "store",
    "spec",
]
WITHOUT_TORCH = set(ORDER) - {"jobs", "train", "zoo"}
ALLOWED = {("zoo", "steplab.train.lamb")}


def imports(path, top_only=False):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in tree.body if top_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def modules():
    for path in SOURCE.rglob("*.py"):
        package = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if not package.startswith("__"):
            yield package, path


def test_imports_point_down():
    for package, path in modules():
        for name in imports(path):
            if name.startswith("steplab.") and (package, name) not in ALLOWED:
                other = name.split(".")[1]
                assert ORDER.index(other) >= ORDER.index(package), f"{path} imports {name}"
                assert package not in WITHOUT_TORCH or other not in ("jobs", "train"), path


def test_the_coordinator_s_packages_do_not_import_torch():
    for package, path in modules():
        if package in WITHOUT_TORCH:
            assert "torch" not in {name.split(".")[0] for name in imports(path, top_only=True)}, (
                path
            )


def private_uses(path):
    """Names with an underscore that are reached from torch, or from its operators."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (n for n in names if re.match(r"(torch|aten|dist|nn|F)(\.\w+)*\._[^_]", n))


def test_private_torch_apis_stay_in_their_seams():
    using = {path.name for _, path in modules() if any(private_uses(path))}
    assert using == {"torch_private.py"}


def test_links_in_the_manual():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, f"{page} links to {target}#{anchor}"
