"""A pipeline's plan for the terminal: its stages, and a picture of its schedule."""

import itertools
import shlex
from collections.abc import Iterator, Sequence

from rich.text import Text

from steplab.core.pipeline_plan import PipelinePlan, ScheduledAction
from steplab.core.result import Result
from steplab.ui.layout import Column, end_of, paragraph, printable, table
from steplab.ui.numbers import magnitude, memory, milliseconds, plural

_KINDS = {
    "F": ("forward", "-", "cyan"),
    "B": ("backward", "=", "green"),
    "I": ("input gradients", "=", "green"),
    "W": ("weight gradients", "~", "magenta"),
}
_IDLE = "."
_NARROWEST_MODULES = 16


def text(plan: PipelinePlan, width: int = 100) -> str:
    """The plan as plain text."""
    return "\n".join(line.plain for line in lines(plan, width))


def lines(plan: PipelinePlan, width: int, label: str = "") -> Iterator[Text]:
    yield paragraph(label + _heading(plan), width, "bold")
    yield from _stages(plan, width)
    sizes = ", ".join(map(memory, plan.rank_memory_mb))
    step = f"simulated step {milliseconds(plan.step_ms)}, bubble {plan.bubble:.0%}"
    yield paragraph(f"{step}; memory by rank {sizes}", width)
    yield from _picture(plan, width)
    yield from (paragraph(note, width) for note in plan.notes)
    yield Text(printable(f"this plan: {_flags(plan)}"))  # on one line, to be copied


def columns(results: Sequence[Result]) -> list[Column]:
    plans = [result.plan for result in results]
    return [
        Column("simulated", [milliseconds(plan.step_ms) if plan else "" for plan in plans]),
        Column("bubble", [f"{plan.bubble:.0%}" if plan else "" for plan in plans]),
    ]


def _heading(plan: PipelinePlan) -> str:
    ranks = plural(len(plan.rank_memory_mb), "rank")
    return f"pipeline: {plan.schedule}, {plural(len(plan.stages), 'stage')} on {ranks}"


def _flags(plan: PipelinePlan) -> str:
    words = ["--schedule", plan.schedule, "--prefetch", str(plan.prefetch)]
    if plan.loops > 1:
        words += ["--loops", str(plan.loops), "--loop-batch", str(plan.loop_batch)]
    if plan.cuts:
        words += ["--cuts", "/".join(plan.cuts)]
    return shlex.join(words)


def _stages(plan: PipelinePlan, width: int) -> Iterator[Text]:
    stages = plan.stages
    numbers = Column("stage", [str(number) for number in range(len(stages))])
    figures = [
        Column("rank", [str(stage.rank) for stage in stages]),
        Column("parameters", [_count(stage.parameters) for stage in stages]),
        Column("forward", [milliseconds(stage.forward_ms) for stage in stages]),
        Column("backward", [milliseconds(stage.backward_ms) for stage in stages]),
        Column("memory", [memory(stage.memory_mb) for stage in stages]),
    ]
    available = width - sum(column.width + 2 for column in (numbers, *figures))
    ends = [stage.modules[:1] + stage.modules[1:][-1:] for stage in stages]
    if available < max(_NARROWEST_MODULES, *(len(" … ".join(names)) for names in ends)):
        available = max(_NARROWEST_MODULES, width - numbers.width - 2)
    modules = Column("modules", [_modules(stage.modules, available) for stage in stages], left=True)
    return table([numbers], [*figures, modules], width)


def _modules(names: list[str], available: int) -> str:
    """All the names if they fit, else as many from each end as fit."""
    options = itertools.chain(
        [", ".join(names) or "-"],
        (
            f"{', '.join(names[:kept])} … {', '.join(names[-kept:])}"
            for kept in range(min(available, (len(names) - 1) // 2), 0, -1)
        ),
    )
    if fitting := next((option for option in options if len(option) <= available), None):
        return fitting
    if len(names) == 1:
        return end_of(names[0], available)
    between = ", " if len(names) == 2 else " … "
    available -= len(between)
    first = end_of(names[0], max(available // 2, available - len(names[-1])))
    return first + between + end_of(names[-1], available - len(first))


def _picture(plan: PipelinePlan, width: int) -> Iterator[Text]:
    spans = [span for row in plan.timeline for span in row]
    # A truncated timeline is drawn only up to its last start, after which ranks would look idle.
    end = max((span.start_ms if plan.truncated else span.end_ms for span in spans), default=0)
    if not end:
        return
    digits = len(str(len(plan.timeline) - 1))
    cells = max(10, width - len("rank  ") - digits)
    for rank, row in enumerate(plan.timeline):
        yield Text(f"rank {rank:>{digits}} ") + _row(row, cells, end / cells, plan.loops > 1)
    kinds = {span.kind for span in spans}
    key = [f"{kind}{fill} {name}" for kind, (name, fill, _) in _KINDS.items() if kind in kinds]
    example = "2F1 is stage 2's micro-batch 1" if plan.loops > 1 else "F1 is micro-batch 1"
    shown = f"the first {milliseconds(end)}" if plan.truncated else f"{milliseconds(end)} across"
    yield paragraph(f"{', '.join(key)}, {_IDLE} waiting; {example}; {shown}", width, "dim")


def _row(spans: list[ScheduledAction], cells: int, cell_ms: float, with_stage: bool) -> Text:
    row = Text()
    for span in spans:
        start, end = (min(cells, round(time / cell_ms)) for time in (span.start_ms, span.end_ms))
        row.append(_IDLE * (start - len(row)), "dim")
        if (length := end - len(row)) > 0:
            _, fill, style = _KINDS[span.kind]
            name = f"{span.stage if with_stage else ''}{span.kind}{span.micro_batch}"
            # Without a gap after it, a number would run into the next action's stage.
            label = next(each for each in (name, span.kind, "") if len(each) + with_stage <= length)
            row.append(label.ljust(length, fill), style)
    return row.append(_IDLE * (cells - len(row)), "dim")


def _count(value: int) -> str:
    return str(value) if value < 1000 else magnitude(value)
