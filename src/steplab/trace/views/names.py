"""Names from traces, made short enough for a table."""

import re

from steplab.ui.layout import clipped

_NOISE = re.compile(r"^void |^aten::|\(anonymous namespace\)::|autograd::engine::evaluate_\w+: ")
_FUNCTION = re.compile(r"(?:\w+::)*(\w+)(?:<(.*?)>(?:\(.*)?|\(.*)")
_WORD = re.compile(r"\b[A-Za-z_]\w{3,}\b(?!::)")
# In a kernel's template these tell nothing, as opposed to the functor that it applies.
_PLUMBING = re.compile(
    r"(float|double|bool|long|char|short|half|__half|Half|BFloat|__nv_bfloat)\d*|(un)?signed|void"
    r"|const|true|false|lambda|operator|[Aa]rray|TensorIterator\w*|gpu_kernel\w*|ReduceOp"
    r"|\w*OffsetCalculator|TensorListMetadata|func_wrapper_t|[AB]?(Un|Bin)aryFunctor"
)
_LONGEST_READ = 2000
_LEAST_OF_FUNCTION = 11


def short_name(name: str, room: int) -> str:
    """One printable line. A C++ kernel first loses its namespaces and most of its template."""
    name = " ".join(name[:_LONGEST_READ].split())
    if not name.isprintable():
        name = "".join(letter if letter.isprintable() else "?" for letter in name)
    if len(name) > room:
        name = _NOISE.sub("", name)
    if len(name) > room and (found := _FUNCTION.fullmatch(name)):
        return _function(found[1], found[2] or "", room)
    return clipped(name, room, 0 if "×" in name else room // 2)  # of shapes, the first say most


def _function(name: str, template: str, room: int) -> str:
    words = (word for word in _WORD.findall(template) if not _PLUMBING.fullmatch(word))
    if telling := next(words, None):
        name = name.removesuffix("_kernel")
        name = clipped(name, max(_LEAST_OF_FUNCTION, room - len(telling) - 2), 0)
        return clipped(f"{name}<{telling}>", room, 1)
    sizes = ",".join(re.findall(r"\b\d+\b", template))
    if sizes and len(name) + 4 < room:
        return clipped(f"{name}<{sizes}>", room, 1)
    return clipped(name, room, room // 2)


def short_shapes(shapes: str) -> str:
    """`[32, 64], [64]` as `32×64, 64`."""
    return re.sub(r"\[([\d, ]+)\]", lambda found: found[1].replace(", ", "×"), shapes)
