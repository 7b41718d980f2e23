"""A model's state under its original names, however it is spread over the ranks."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steplab.core.errors import InputError, Unsupported
from steplab.train.parallel import shards
from steplab.train.parallel.mesh import Mesh
from steplab.train.parallel.replicas import Replicas
from steplab.train.rank_tensors import RankTensors

Keep = Callable[[str, Tensor], Any]
"""Takes a tensor's name and the tensor, and returns what a checkpoint holds for it."""
Fetch = Callable[[Tensor, Tensor], Tensor]
"""Takes what a checkpoint holds for a tensor, and returns it sharded like the second argument."""


class ModelState:
    """Every rank makes the same calls. Rank 0 gets everything, and the others what they hold."""

    def __init__(self, rank_tensors: RankTensors, replicas: Replicas) -> None:
        self.rank_tensors = rank_tensors
        self.mesh, self._model = rank_tensors.mesh, rank_tensors.model
        self._split = self.mesh.pp > 1 or any(map(shards.is_sharded, rank_tensors.parameters()))
        self._self_sharded = replicas.sharded
        self._local = {name for name, p in rank_tensors.named_parameters() if p in replicas.local}

    def state_dict(self, keep: Keep = lambda _, tensor: host_copy(tensor)) -> dict[str, Any]:
        """The model's state, by default as CPU copies. Tied weights share one copy."""
        state = self._model.state_dict(keep_vars=True)
        held = ((name, value) for name, value in state.items() if self.rank_tensors.holds(name))
        found = self.collect(kept(held, keep))
        for name in state.keys() - found.keys():
            del state[name]
        state.update(found)  # keeps the order and version metadata of torch's own dict
        return state

    def collect(self, own: dict[str, Any]) -> dict[str, Any]:
        """Takes this rank's values by tensor name. On rank 0, adds those of the other ranks."""
        if self._self_sharded:
            claims = [name for names in self.mesh.exchange(self._local) for name in names]
            if len(set(claims)) < len(claims):
                raise Unsupported(
                    "several ranks hold different parameters under the same name, so they cannot "
                    "be merged into one state_dict; in `parallelize`, give each rank's "
                    "parameters unique names"
                )
            first = self.mesh.exchange(set(own))[0]
            sent = {name: value for name, value in own.items() if name not in first}
        elif self.mesh.pp > 1:
            sends = self.mesh.rank == self.mesh.stage * self.mesh.cp * self.mesh.tp > 0
            sent = {
                name: own[name] for name in own if sends and self.rank_tensors.is_first_holder(name)
            }
        else:
            return own
        return own | {
            name: value for part in self.mesh.gather(sent) for name, value in part.items()
        }

    def everywhere(self, names: Iterable[str]) -> set[str]:
        """Adds the other ranks' names, if the workload's `parallelize` has sharded the model."""
        return set(names).union(*self.mesh.exchange(set(names)) if self._self_sharded else ())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads this rank's part of the state."""
        if not (self._split or self._self_sharded):
            self._load_whole(state)
            return
        self.refuse("cannot load this state", self.mismatch(state))
        self.load_own(self.own_part(state, shards.shard_like))

    def own_part(self, state: Mapping[str, Any], fetch: Fetch) -> dict[str, Any]:
        """This rank's shards of a state that `mismatch` has accepted."""
        own = self._model.state_dict(keep_vars=True)
        fetched: dict[tuple[int, int], Tensor] = {}  # a tied weight is read once
        for name, tensor in tuple(own.items()):
            if not self.rank_tensors.holds(name):
                del own[name]
            elif isinstance(tensor, Tensor):
                if (pair := (id(state[name]), id(tensor))) not in fetched:
                    fetched[pair] = fetch(state[name], tensor)
                own[name] = fetched[pair]
            else:
                own[name] = state[name]
        return own

    def load_own(self, own: Mapping[str, Any]) -> None:
        """Loads what `own_part` returned."""
        self._model.load_state_dict(own, strict=False)

    def _load_whole(self, state: Mapping[str, Any]) -> None:
        """Tries even a state that does not match, since a module may convert an older format."""
        problem = self.mismatch(state)
        before = self.state_dict() if problem else {}
        try:
            self._model.load_state_dict(state)
        except (RuntimeError, TypeError):
            if not problem:
                raise
            self._model.load_state_dict(before)
            raise InputError(f"cannot load this state: {problem}") from None

    def mismatch(self, state: Any) -> str | None:
        """Why the state does not fit this rank's part of the model, if it does not."""
        own = self._model.state_dict()
        known = self.everywhere(own.keys())
        if not isinstance(state, Mapping):
            return f"expected a mapping from names to tensors, not {type(state).__name__}"
        for name, value in own.items():
            if not self.rank_tensors.holds(name):
                continue
            if name not in state:
                return f"it lacks {name}"
            if isinstance(value, Tensor) and (problem := wrong_shape(name, state[name], value)):
                return problem
        return next((f"the model has no {name}" for name in state if name not in known), None)

    def refuse(self, what: str, problem: str | None) -> None:
        """Raises InputError on all ranks if any rank passes a problem."""
        if problem := next(filter(None, self.mesh.exchange(problem)), None):
            raise InputError(f"{what}: {problem}")


@contextmanager
def mesh_wide_errors(mesh: Mesh, refusal: str) -> Iterator[None]:
    """If the block fails on any rank, all raise the same InputError."""
    problem = cause = None
    try:
        yield
    except Exception as error:  # a damaged file can cause an error of any kind
        plain = isinstance(error, OSError | ValueError | pickle.UnpicklingError)
        problem, cause = str(error) if plain else f"{type(error).__name__}: {error}", error
    if problem := next(filter(None, mesh.exchange(problem)), None):
        raise InputError(f"{refusal}: {problem}") from cause


def wrong_shape(name: str, given: Any, wanted: Tensor) -> str | None:
    """What is wrong with `given` as the values of `wanted`, if anything."""
    if not isinstance(given, Tensor):
        return f"its {name} is {type(given).__name__}, not a tensor"
    if given.shape != wanted.shape:
        return f"its {name} has shape {tuple(given.shape)}, not {tuple(wanted.shape)}"
    return None


def kept(named: Iterable[tuple[str, Any]], keep: Keep) -> dict[str, Any]:
    """Tied tensors are kept once, and non-tensors are passed through."""
    copies: dict[Tensor, Any] = {}
    found = {}
    for name, value in named:
        if isinstance(value, Tensor) and value not in copies:
            copies[value] = keep(name, value)
        found[name] = copies[value] if isinstance(value, Tensor) else value
    return found


def host_copy(tensor: Tensor, parameter: Tensor | None = None) -> Tensor:
    """All of the tensor's values, in new host memory. `parameter` is as for `full_tensor`."""
    layout = torch.preserve_format if tensor.is_sparse else torch.contiguous_format
    whole = shards.full_tensor(tensor, parameter)
    return whole.detach().to("cpu", copy=True, memory_format=layout)
