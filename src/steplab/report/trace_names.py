"""Names from traces, made short enough for a table."""

import re

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|autograd::engine::evaluate_function: ")
_WORD = re.compile(r"\b[A-Za-z_]\w{3,}\b(?!::)")
# In a kernel's template these tell nothing, as opposed to the functor that it applies.
_PLUMBING = re.compile(
    r"float|double|bool|long|char|short|(un)?signed|void|const|true|false|half|__half|Half|BFloat16"
    r"|lambda|operator|[Aa]rray|TensorIterator\w*|gpu_kernel\w*|\w*OffsetCalculator"
    r"|TensorListMetadata|ReduceOp|func_wrapper_t|[AB]?(Un|Bin)aryFunctor|BinaryOp\w*Functor"
)
_LONGEST_READ = 2000


def short_name(name: str, room: int) -> str:
    """One printable line. A C++ kernel first loses its namespaces and most of its template."""
    name = "".join(c if c.isprintable() else "?" for c in " ".join(name[:_LONGEST_READ].split()))
    if len(name) > room:
        name = _NOISE.sub("", name)
    if len(name) > room and (found := re.match(r"((?:\w+::)*)(\w+)(<.*|\(.*)", name)):
        words = _WORD.findall(found[3].rpartition(">(")[0]) if found[3][0] == "<" else []
        telling = next((word for word in words if not _PLUMBING.fullmatch(word)), None)
        name = f"{found[2].removesuffix('_kernel')}<{telling}>" if telling else found[2]
    if len(name) <= room:
        return name
    end = room // 2
    return f"{name[: room - end - 1]}…{name[-end:]}"
