"""Reads and writes plans in transformers' form, which maps module patterns to styles."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from steplab.core.errors import InputError, unknown

COLUMN, PACKED_COLUMN, GATHERED = "colwise", "packed_colwise", "colwise_gather_output"
ROW, PACKED_ROW, SPLIT_INPUT = "rowwise", "packed_rowwise", "rowwise_split_input"
VOCABULARY, FEATURES = "embedding_rowwise", "embedding_colwise"
EXPERTS, HEADS = "moe_tp_experts", "attention_heads"
PARTIAL, REPLICATED = "replicated_with_grad_allreduce", "replicate"

_STYLES = {
    **dict.fromkeys((COLUMN, PACKED_COLUMN, "unit_colwise", "local_colwise"), COLUMN),
    **dict.fromkeys((ROW, PACKED_ROW, "unit_rowwise", "local_rowwise"), ROW),
    **dict.fromkeys((GATHERED, "colwise_rep"), GATHERED),
    **dict.fromkeys((SPLIT_INPUT, "rowwise_rep"), SPLIT_INPUT),
    **{style: style for style in (VOCABULARY, FEATURES, EXPERTS, HEADS, REPLICATED)},
    # These say where sums are taken, which is always worked out from the graph.
    **dict.fromkeys((PARTIAL, "mla_kv_a_proj", "all_reduce", "local_params"), PARTIAL),
    **dict.fromkeys(("sequence_parallel", "local", "gather"), PARTIAL),
}


def read_plan(model: nn.Module, plan: Mapping[str, str] | None) -> tuple[str, dict[str, str]]:
    """The plan's source, and the style of each module that it names."""
    if plan is not None:
        return "workload", _resolve(model, plan, strict=True)
    for prefix, module in model.named_modules():
        config = getattr(module, "config", None)
        plans = [getattr(module, name, None) for name in ("_tp_plan", "tp_plan")]
        plans += [getattr(owner, "base_model_tp_plan", None) for owner in (module, config)]
        for own in plans:
            if isinstance(own, Mapping) and (styles := _resolve(module, own, strict=False)):
                return "model", {f"{prefix}.{k}".lstrip("."): v for k, v in styles.items()}
    return "graph", {}


def _resolve(model: nn.Module, plan: Mapping[str, str], strict: bool) -> dict[str, str]:
    modules = dict(model.named_modules())
    owners = {name: name for name in modules}
    owners |= {name: name.rpartition(".")[0] for name, _ in model.named_parameters()}
    styles = {}
    for pattern, style in plan.items():
        # A pattern may also be relative to an inner model, as those of transformers' configs are.
        names = _matching(str(pattern), owners) or _matching(str(pattern), owners, anywhere=True)
        is_known = isinstance(style, str) and style in _STYLES
        if strict and not is_known:
            raise unknown("tp_plan style", str(style), _STYLES)
        if strict and not names:
            example = next((wildcard(n) for n, m in modules.items() if type(m) is nn.Linear), "")
            raise InputError(
                f"the tp_plan pattern {pattern!r} matches no module of {type(model).__name__}"
                + (f"; its linear layers have names such as {example!r}" if example else "")
            )
        for name in names if is_known else ():
            styles[owners[name]] = _for_module(modules[owners[name]], _STYLES[style])
    return styles


def _for_module(module: nn.Module, style: str) -> str:
    if isinstance(module, nn.Embedding):
        return {COLUMN: FEATURES, GATHERED: FEATURES, ROW: VOCABULARY}.get(style, style)
    return style


def _matching(pattern: str, names: Iterable[str], anywhere: bool = False) -> list[str]:
    """A `*` stands for one part of a dotted name."""
    wanted = pattern.split(".")

    def matches(parts: list[str]) -> bool:
        parts = parts[-len(wanted) :] if anywhere else parts
        return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))

    return [name for name in names if matches(name.split("."))]


def wildcard(name: str) -> str:
    """The name with `*` for the numbers of repeated blocks. A layer's own number stays."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


def as_patterns(model: nn.Module, styles: dict[str, str]) -> dict[str, str]:
    """The shortest plan that gives exactly these modules these styles, in the model's order."""
    names = [name for name, _ in model.named_modules()]
    alike = defaultdict(list)
    for name in names:
        if name in styles:
            alike[wildcard(name)].append(name)
    patterns = {}
    for pattern, members in alike.items():
        if len({styles.get(name) for name in _matching(pattern, names)}) == 1:
            patterns[pattern] = styles[members[0]]
        else:
            patterns |= {name: styles[name] for name in members}
    return patterns
