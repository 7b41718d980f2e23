"""A recorded model's parameters, and the parts that FSDP and pipelines divide it into."""

from collections import Counter

from torch import Tensor, nn

from steplab.core.setup import Setup
from steplab.predict.recorded_step import RecordedParameter, RecordedUnit
from steplab.predict.recording.operator_log import OperatorLog
from steplab.predict.recording.structure import CallStructure, RecordedPass
from steplab.predict.recording.trainer import RecordingTrainer
from steplab.train.blocks import find_blocks, find_chains
from steplab.train.parallel import fsdp_layout
from steplab.train.parallel.mesh import Mesh
from steplab.train.parameters import weight_count
from steplab.train.rank_tensors import RankTensors


class ModelParts:
    """Must be created while the gradients of the micro-batch `first` still exist."""

    def __init__(
        self,
        trainer: RecordingTrainer,
        log: OperatorLog,
        first: RecordedPass,
        later: RecordedPass,
        batch: list[Tensor],
    ) -> None:
        self._trainer, self._memory = trainer, log.memory
        model, self._numbers = trainer.model, trainer.replica_of.numbers
        self.names = [name for name, _ in model.named_modules()]
        weights = self._memory.records_of(model.parameters())
        self.given = weights | self._memory.records_of([*model.buffers(), *batch])
        cuttable = {self._numbers[module] for module in _cuttable(model, trainer.setup.recompute)}
        self.first = CallStructure(first, self.names, cuttable, weights)
        self.later = CallStructure(later, self.names, cuttable, weights)
        self.parameters = self._parameters(first, later)
        self.unit_numbers: dict[int, int] = {}
        """The number of each FSDP unit, by the number of its module."""
        self.units = self._units()

    def _parameters(self, first: RecordedPass, later: RecordedPass) -> list[RecordedParameter]:
        trainer, memory = self._trainer, self._memory
        named = trainer.model.named_parameters(remove_duplicate=False)
        names = Counter(parameter for _, parameter in named)
        using = self.first.segments_using()
        return [
            RecordedParameter(
                name=name,
                shape=tuple(p.shape),
                dtype=str(p.dtype).removeprefix("torch."),
                bytes=p.numel() * p.element_size(),
                trained=p.requires_grad and trainer.setup.mode != "infer",
                gradient_bytes=self._gradient_bytes(p),
                state_bytes=memory.bytes_of(trainer.state_of(p)),
                ready=first.ready.get(index, -1),
                ready_later=later.ready.get(index, -1),
                segments=using.get(memory.record_of(p), ()),
                tied=names[p] > 1,
                sparse=p.grad is not None and p.grad.is_sparse,
                local=p in trainer.replica_of.local,
                packed=weight_count(p) if weight_count(p) != p.numel() else 0,
            )
            for index, (name, p) in enumerate(trainer.model.named_parameters())
        ]

    def _gradient_bytes(self, parameter: nn.Parameter) -> int:
        if (gradient := parameter.grad) is None:
            return 0
        return self._memory.bytes_of([gradient]) if gradient.is_sparse else gradient.nbytes

    def _units(self) -> list[RecordedUnit]:
        model = self._trainer.model
        places = fsdp_layout.shardable(RankTensors(model, Mesh(Setup())))
        owned = fsdp_layout.own_parameters(model, places)
        blocks = {name: self._memory.record_of(p) for name, p in model.named_parameters()}
        indices = {name: index for index, name in enumerate(blocks)}
        owners = {
            blocks[name]: self._numbers[block] for block, own in owned.items() for name in own
        }
        used_elsewhere = self.first.used_outside(owners)
        units = []
        for block, own in owned.items():
            if kept := [name for name in own if blocks[name] not in used_elsewhere]:
                number = self._numbers[block]
                units.append(
                    RecordedUnit(self.names[number], tuple(indices[name] for name in kept))
                )
                self.unit_numbers[number] = len(units)
                for name in kept:
                    del places[name]
        return [RecordedUnit("", tuple(indices[name] for name in places)), *units]


def _cuttable(model: nn.Module, recompute: bool) -> set[nn.Module]:
    """The modules before which a pipeline may be cut: the blocks, their children (unless the blocks
    are checkpointed), and every module outside the blocks."""
    blocks, chains = find_blocks(model), find_chains(model)
    inner = {module for block in blocks for module in block.modules()} - set(blocks)
    opened = [block for block in blocks if not recompute or block in chains]
    return set(model.modules()) - inner | {child for b in opened for child in b.children()}
