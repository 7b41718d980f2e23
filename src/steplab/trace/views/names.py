"""Names from traces, made short enough for a table."""

import re

from steplab.ui.layout import clipped

_NOISE = re.compile(r"^void |^aten::|\(anonymous namespace\)::|autograd::engine::evaluate_\w+: ")
_FUNCTION = re.compile(r"(?:\w+::)*(\w+)(?:<(.*?)>(?:\(.*)?|\(.*)")
_WORD = re.compile(r"\b[A-Za-z_]\w{3,}\b(?!::)")
# Template arguments that most kernels have. Dropping them leaves the functor that is applied.
_BOILERPLATE = re.compile(
    r"(float|double|bool|long|char|short|half|__half|Half|BFloat|__nv_bfloat)\d*|(un)?signed|void"
    r"|const|true|false|lambda|operator|[Aa]rray|TensorIterator\w*|gpu_kernel\w*|ReduceOp"
    r"|\w*OffsetCalculator|TensorListMetadata|func_wrapper_t|[AB]?(Un|Bin)aryFunctor"
)
_LONGEST_READ = 2000
_MIN_FUNCTION_WIDTH = 11


def short_name(name: str, width: int) -> str:
    """One printable line. A C++ kernel first loses its namespaces and most of its template."""
    name = " ".join(name[:_LONGEST_READ].split())
    if not name.isprintable():
        name = "".join(letter if letter.isprintable() else "?" for letter in name)
    if len(name) > width:
        name = _NOISE.sub("", name)
    if len(name) > width and (found := _FUNCTION.fullmatch(name)):
        return _function(found[1], found[2] or "", width)
    return clipped(name, width, 0 if "×" in name else width // 2)  # keep the first shapes


def _function(name: str, template: str, width: int) -> str:
    words = (word for word in _WORD.findall(template) if not _BOILERPLATE.fullmatch(word))
    if functor := next(words, None):
        name = name.removesuffix("_kernel")
        name = clipped(name, max(_MIN_FUNCTION_WIDTH, width - len(functor) - 2), 0)
        return clipped(f"{name}<{functor}>", width, 1)
    sizes = ",".join(re.findall(r"\b\d+\b", template))
    if sizes and len(name) + 4 < width:
        return clipped(f"{name}<{sizes}>", width, 1)
    return clipped(name, width, width // 2)


def short_shapes(shapes: str) -> str:
    """`[32, 64], [64]` as `32×64, 64`."""
    return re.sub(r"\[([\d, ]+)\]", lambda found: found[1].replace(", ", "×"), shapes)
