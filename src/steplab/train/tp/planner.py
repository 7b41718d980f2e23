"""Chooses what to split, and keeps only what the graph and a second pass show to be right."""

from contextlib import ExitStack

from steplab.core.errors import Unsupported
from steplab.core.setup import Setup
from steplab.train.blocks import find_blocks
from steplab.train.gradient_hooks import has_hooks
from steplab.train.parallel.replicas import sparse_parameters
from steplab.train.patching import patched
from steplab.train.tp import given
from steplab.train.tp.choice import ModuleChoice
from steplab.train.tp.gradients import GradientSums, place_sums
from steplab.train.tp.graph import ENTER, CannotSplit, ModuleRun, TracedCall, TracedTensor
from steplab.train.tp.layers import find_splittable
from steplab.train.tp.plan import ArgumentChange, EditTable, PositionAxis, ProvedCalls, TensorPlan
from steplab.train.tp.positions import BlockSpan, SpanFinder, block_runs
from steplab.train.tp.proof import SplitRehearsal
from steplab.train.tp.recording import PassRecorder
from steplab.train.tp.rules.arithmetic import ATTENTION
from steplab.train.tp.splits import Spread
from steplab.train.tp.trial import ShapePass


class TensorPlanner:
    def __init__(self, trial: ShapePass, setup: Setup, source: str, styles: dict[str, str]) -> None:
        self._trial, self._model, self._setup, self._source = trial, trial.model, setup, source
        with trial.rolled_back():
            self._modules = find_splittable(self._model)
        recorder = PassRecorder(trial, self._modules)
        try:
            recorder.follow()
        except CannotSplit as error:
            raise Unsupported(f"tp cannot split this workload: {error}; try dp") from None
        self._graph = recorder.graph
        self._choice = ModuleChoice(self._model, self._modules, self._graph, setup, source, styles)
        self._position_notes: list[str] = []

    def plan(self) -> TensorPlan:
        while True:
            self._choice.require_something()
            try:
                sums = self._region_sums()
                return self._plan(sums, *self._with_positions(sums))
            except CannotSplit as error:
                self._choice.drop_region_at(error)

    def _regions(self) -> Spread:
        joint = Spread()
        for region in self._choice.regions:
            joint.splits |= region.spread.splits
            joint.calls |= region.spread.calls
        return joint

    def _region_sums(self) -> GradientSums:
        joint, uses = self._regions(), {}
        split = {name for region in self._choice.regions for name in region.layers}
        for node in joint.calls:
            own = (x for x in node.inputs if not (x.parameter and node.target in split))
            uses[node] = [value for value in own if value not in joint.splits]
        owners = [run for region in self._choice.regions for run in region.owners]
        sums = place_sums(self._graph, uses, owners, self._needs_whole_gradient(tables_only=True))
        sums.parameters = self._choice.settle_partial(sums.parameters)
        return sums

    def _needs_whole_gradient(self, tables_only: bool = False) -> set[TracedTensor]:
        sparse, named = sparse_parameters(self._model), self._model.named_parameters()
        found = {self._graph.parameters[n] for n, p in named if p in sparse or has_hooks(p)}
        return found | {
            value for node in self._choice.single_calls(tables_only) for value in node.outputs
        }

    def _rehearse(self, spans: list[BlockSpan]) -> dict[str, EditTable]:
        ranks, regions = self._setup.tp, self._regions()
        rehearsal = SplitRehearsal(self._trial, self._modules, self._graph, regions, spans, ranks)
        with ExitStack() as stack:
            for (module, name), count in self._choice.head_counts.items():
                stack.enter_context(
                    patched(self._model.get_submodule(module), name, count // ranks)
                )
            return rehearsal.edit_tables()

    def _with_positions(
        self, sums: GradientSums
    ) -> tuple[dict[str, EditTable], list[BlockSpan], GradientSums]:
        """Adds sequence parallelism where it is wanted and can be done."""
        setup, self._position_notes = self._setup, []
        if setup.sequence_parallel is False or (
            setup.sequence_parallel is None and setup.pp * setup.cp > 1
        ):
            return self._rehearse([]), [], GradientSums([], [])
        spans, reasons = self._spans(sums)
        found = None
        if spans:
            try:
                more = self._position_sums(spans, sums)
                found = self._rehearse(spans), spans, more
            except CannotSplit as error:
                reasons.append(str(error))
        # A fault of a region is raised here, before sequence parallelism is blamed for it.
        found = found or (self._rehearse([]), [], GradientSums([], []))
        if reasons and setup.sequence_parallel:
            raise Unsupported(
                f"sequence_parallel cannot split this model by position: {reasons[0]}; leave "
                "sequence_parallel out"
            )
        extent = "some blocks are" if found[1] else "the blocks are"
        self._position_notes = [f"{extent} not split by position: {each}" for each in reasons[:1]]
        return found

    def _spans(self, sums: GradientSums) -> tuple[list[BlockSpan], list[str]]:
        calls, regions = self._graph.calls, self._choice.regions
        lasts = [name for each in regions for name in each.layers if name not in each.columns]
        ends = [node for name in lasts for node in calls[name]]
        whole = {*self._regions().calls, *self._choice.single_calls()}
        finder = SpanFinder(self._graph, self._trial.samples, sums.arguments, ends, whole)
        blocks = set(find_blocks(self._model))
        names = {name for name, module in self._model.named_modules() if module in blocks}
        spans, reasons = [], []
        runs = block_runs(self._graph, names, ends)
        for run in runs:
            try:
                spans += self._spans_of(finder, run)
            except CannotSplit as error:
                reasons.append(str(error))
        return spans, reasons if runs else ["no repeated block holds a pair of split layers"]

    def _spans_of(self, finder: SpanFinder, blocks: list[ModuleRun]) -> list[BlockSpan]:
        """A pipeline's stages exchange whole tensors, so there each block splits its own input."""
        asked = bool(self._setup.sequence_parallel)
        try:
            if self._setup.pp == 1:
                return [finder.span(blocks, asked)]
        except CannotSplit:
            if not asked:
                raise
        return [finder.span([block], asked) for block in blocks]

    def _position_sums(self, spans: list[BlockSpan], sums: GradientSums) -> GradientSums:
        uses = {
            node: [value for value in node.inputs if value not in span.spread.splits]
            for span in spans
            for node, call in span.spread.calls.items()
            if call.outputs
        }
        taken = (*self._regions().calls, *sums.arguments)
        excluded = {value for node in taken for value in node.outputs}
        excluded |= {node.outputs[0] for span in spans for node in span.joins}
        blocks = [run for span in spans for run in span.blocks]
        more = place_sums(self._graph, uses, blocks, excluded | self._needs_whole_gradient())
        # A bias is added after the sum is scattered, so it too sees only some positions.
        for node in (node for span in spans for node in span.scatters):
            more.parameters += self._choice.replicated_weights(node.target)
        return more

    def _plan(
        self,
        sums: GradientSums,
        edits: dict[str, EditTable],
        spans: list[BlockSpan],
        more: GradientSums,
    ) -> TensorPlan:
        plan = TensorPlan(self._source, self._choice.module_splits(), edits=edits)
        plan.head_counts = self._choice.head_counts
        changes = {
            node: ArgumentChange("sum", node.keys) for node in (*sums.arguments, *more.arguments)
        }
        for span in spans:
            _add_span(plan, span, changes)
        for node, change in changes.items():
            if change not in plan.arguments.setdefault(node.module, []):
                plan.arguments[node.module].append(change)
        partial = [*sums.parameters, *self._choice.partial_biases()]
        plan.partial = list(dict.fromkeys([*partial, *more.parameters]))
        owners = (run.name for region in self._choice.regions for run in region.owners if run)
        plan.uncut = _outermost({*owners, *plan.modules, *plan.arguments, *plan.outputs, *edits})
        styles = {name.rpartition(".")[0]: given.PARTIAL for name in partial if "." in name}
        styles |= {name: split.style for name, split in plan.modules.items()}
        plan.patterns = given.as_patterns(self._model, styles)
        plan.notes = [*self._choice.notes(), *self._position_notes]
        plan.proved = self._proved_calls([self._regions(), *(span.spread for span in spans)])
        return plan

    def _proved_calls(self, spreads: list[Spread]) -> ProvedCalls:
        calls = [node for spread in spreads for node in spread.calls if node.name != ENTER]
        layers = (self._model.get_submodule(node.target) for node in calls if node.target)
        masks = (node.argument(3, "attn_mask") for node in calls if node.name == ATTENTION)
        return ProvedCalls(
            {node.site for node in calls},
            {getattr(type(layer).forward, "__qualname__", "") for layer in layers},
            any(isinstance(mask, TracedTensor) and mask.differentiable for mask in masks),
        )


def _add_span(plan: TensorPlan, span: BlockSpan, changes: dict[TracedCall, ArgumentChange]) -> None:
    splits, last = span.spread.splits, span.blocks[-1]

    def axis(value: TracedTensor) -> PositionAxis:
        return PositionAxis(span.blocks[0].name, splits[value].dim)

    changes[span.entry] = ArgumentChange("scatter", span.entry.keys, axis(span.entry.outputs[0]))
    for node in span.gathers:
        changes[node] = ArgumentChange("gather", node.keys, axis(node.inputs[0]))
    for node in span.joins:
        changes[node] = ArgumentChange("join", node.keys, axis(node.inputs[0]))
    for run in span.whole_runs:
        plan.scattered[run.name] = {key: axis(x) for key, x in run.outputs.items() if x in splits}
    for node in span.scatters:
        plan.modules[node.target].scatter = axis(node.outputs[0])
    plan.outputs[last.name] = {key: axis(x) for key, x in last.outputs.items() if x in splits}


def _outermost(names: set[str]) -> set[str]:
    return {name for name in names if names.isdisjoint(_parents(name))}


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]
