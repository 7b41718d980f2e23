"""What tensor parallelism does to a model, by the names of its modules. Rank 0 sends it to all."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steplab.train.tp.graph import Key, Site
from steplab.train.tp.layers import WeightCut


class PositionAxis(NamedTuple):
    """Where a tensor's positions are split under sequence parallelism."""

    first_block: str
    """The block that split them, and so knows how many there are."""
    dim: int


@dataclass
class ModuleSplit:
    style: str
    cuts: dict[str, WeightCut]
    scatter: PositionAxis | None = None
    """Set if the sum of the ranks' outputs is split by position."""
    keeps_logits_split: bool = False
    passes_partial_gradient: bool = False
    """Whether its gathered output gets a partial gradient, and its input is to get one too."""


class ArgumentChange(NamedTuple):
    kind: str
    """`sum` its gradient, `join` its positions, do both (`gather`), or `scatter` them."""
    keys: tuple[Key, ...]
    axis: PositionAxis | None = None


class CallEdit(NamedTuple):
    """A change to one leaf of a torch call's arguments, or to how the call runs."""

    kind: str
    """`divide` or `multiply` a size, `take` this rank's part of a tensor, or use an `own_rng`."""
    leaf: int = 0
    dim: int = 0
    section: int = 0
    """The size of the sections along `dim`, or 0 if there is only one."""
    partner: tuple[int, int] | None = None
    """The leaf and dimension of a split operand. If given, `take` applies only where that has one
    rank's share of the size."""


CallEdits = tuple[CallEdit, ...]
EditTable = dict[tuple[Any, ...], tuple[CallEdits, ...]]
"""By `edits.call_key`: the edits of all such calls, or else those of each such call in turn."""


@dataclass
class ProvedCalls:
    """Where the trial pass made calls on split tensors."""

    sites: set[Site] = field(default_factory=set)
    layers: set[str] = field(default_factory=set)
    """The forward methods of linear layers, into which that pass did not look."""
    learned_mask: bool = False
    """Whether it gave attention a replicated mask that has a gradient."""


@dataclass
class TensorPlan:
    source: str
    modules: dict[str, ModuleSplit] = field(default_factory=dict)
    arguments: dict[str, list[ArgumentChange]] = field(default_factory=dict)
    outputs: dict[str, dict[int | None, PositionAxis]] = field(default_factory=dict)
    """The results of blocks whose positions are gathered."""
    scattered: dict[str, dict[int | None, PositionAxis]] = field(default_factory=dict)
    """The results of modules that ran on all positions inside such blocks."""
    edits: dict[str, EditTable] = field(default_factory=dict)
    head_counts: dict[tuple[str, str], int] = field(default_factory=dict)
    """The whole values of the attributes that become one rank's share, by module and name."""
    partial: list[str] = field(default_factory=list)
    """The replicated parameters whose gradients are summed over the ranks."""
    uncut: set[str] = field(default_factory=set)
    patterns: dict[str, str] = field(default_factory=dict)
    proved: ProvedCalls = field(default_factory=ProvedCalls)
    notes: list[str] = field(default_factory=list)
