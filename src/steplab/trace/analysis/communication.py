"""Which work is communication: by a kernel's name, by its operator, or by the user's pattern."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steplab.trace.analysis.host import HostEvents
from steplab.trace.analysis.spans import Ints, Mask, Spans, distinct, pick
from steplab.trace.events import EventKind

C10D = r"^_?c10d(_functional)?::|^record_param_comms$"
NCCL = re.compile(r"[nr]ccl", re.IGNORECASE)

# "all" must start a word, which it does not in `small_gather`.
_COLLECTIVE = re.compile(
    r"(?:(?<![A-Za-z])all|(?<=shot)all|All|(?<![A-Z])ALL)_?(?i:reduce|gather|to_?all|2all)"
    r"|(?i:reduce_?scatter|cross_device_reduce)"
)
_LIBRARY = re.compile(
    r"deep_?ep(?![a-z])|hybrid_ep::|pplx|(nv|roc)shmem|_on_stream_kernel|symm(etric)?_?mem"
    r"|multimem|msccl|userbuffers|quickreduce|custom_ar::"
)
# These are compute even if their names mention a collective. Inductor names kernels after nearby
# operators, FSDP's kernels only pack a buffer, and a warp or block all-reduce stays on one GPU.
_COMPUTES = re.compile(
    r"(?i)gemm|matmul|_mm(\b|_)|cutlass|nvjet|^Cijk_|at::native::|^triton_(poi|red|per|tem|for|spl)"
    r"|^fsdp::|(warp|block)_?all_?reduce"
)
_INNERMOST_BRACKETS = re.compile(r"<[^<>()]*>|\([^<>()]*\)")
_DEEPEST_BRACKETS = 32


def on_gpu(host: HostEvents, rows: Ints, launch: Ints, owner: Ints, pattern: str | None) -> Mask:
    """Which of the device events `rows` are communication.

    `launch` and `owner` give each event's launch call and operator, as rows of `host`.
    """
    trace, names = host.trace, host.trace.name[rows]
    is_kernel = trace.kind[rows] == EventKind.KERNEL
    by_name = _passing(host, names, lambda name: NCCL.search(name) or _communicates(name))
    operators = host.named(C10D) | _passing(host, host.name, _communicates)
    # Only kernels that the operator launches directly. A nested copy or division is compute.
    by_operator = pick(operators, owner, False)
    by_operator[by_operator] = ~_passing(host, names[by_operator], _computes)
    # Symmetric memory moves data with the copy engines too, also between its fused products.
    around = host.inside(operators | host.named("^symm_mem::"))
    to_peer = host.test("PtoP|PeerToPeer")[names] & pick(around, owner, False)
    found = np.where(is_kernel, by_name | by_operator, to_peer)
    if pattern:
        chosen = _chosen_by(host, pattern)
        found |= host.test(f"(?i){pattern}")[names]
        found |= pick(chosen, launch, False) | pick(chosen, owner, False)
    return found


def on_cpu(host: HostEvents, pattern: str | None) -> Mask:
    """Which rows of `host` are communication."""
    found = host.inside(host.named(C10D))
    return found | _chosen_by(host, pattern) if pattern else found


def _chosen_by(host: HostEvents, pattern: str) -> Mask:
    """The host's rows in an operator that matches, or in such an annotation of their thread."""
    pattern = f"(?i){pattern}"
    chosen, annotations = host.named(pattern) & host.is_operator, host.annotations(pattern)
    threads = host.trace.thread[annotations]
    for thread in distinct(threads).tolist():
        spans = Spans.of(*host.times(annotations[threads == thread]))
        whole = spans.within(host.start, host.end) == host.end - host.start
        chosen |= (host.thread == thread) & spans.holds(host.start) & whole
    return host.inside(chosen)


def function_name(name: str) -> str:
    """A kernel's function name, with namespaces but without template and argument types."""
    for _ in range(_DEEPEST_BRACKETS):
        name, removed = _INNERMOST_BRACKETS.subn("", name)
        if not removed:
            break
    return name.removeprefix("void ").removeprefix("::").strip()


def is_collective(name: str) -> bool:
    """Whether this name is that of an exchange which ends only once every rank has begun it."""
    return bool(_COLLECTIVE.search(name)) or "barrier" in name.lower()


def _passing(host: HostEvents, names: NDArray[Any], test: Callable[[str], object]) -> Mask:
    """Which of these indexes into the trace's names pass. Each name is tested once."""
    passes = np.zeros(len(host.trace.names), bool)
    for index in np.flatnonzero(np.bincount(names)).tolist():
        passes[index] = bool(test(host.trace.names[index]))
    return passes[names]


def _communicates(name: str) -> bool:
    # The whole name is tried first, as few pass and brackets are slow to remove.
    return _mentions(name) and _mentions(function_name(name)) and not _computes(name)


def _mentions(name: str) -> bool:
    return bool(_LIBRARY.search(name.lower()) or _COLLECTIVE.search(name))


def _computes(name: str) -> bool:
    return bool(_COMPUTES.search(function_name(name)))
