"""Records what writes each large tensor, and frees those that were not used lately.

A freed tensor keeps its shape, and its storage is resized to nothing. Its contents are restored
before an operator reads them. A storage that is reached in any other way, as through numpy or from
another thread, is restored for good.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from steplab.train.deferred import replay
from steplab.train.deferred.mapped_files import is_mapped
from steplab.train.deferred.replay import KeptArgument, RecordedWrite, StorageHistory, StorageView
from steplab.train.deferred.torch_private import leaves, short_name, storage_of
from steplab.train.patching import patched
from steplab.train.torch_private import OperatorMode, has_own_storage, map_leaves, written_arguments

SMALLEST_BYTES = 2**15
_WEIGHTS_IN_MEMORY, _OTHERS_IN_MEMORY = 2, 10
_OVERWRITES = {
    *("normal_", "uniform_", "fill_", "zero_", "copy_", "random_", "bernoulli_", "exponential_"),
}
_METADATA = {"_unsafe_view", "_has_compatible_shallow_copy_type", "is_same_size"}
_CHANGES_STORAGE = {"set_", "resize_", "resize_as_"}
_BYPASSES_OPERATORS = {
    *("numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "const_data_ptr", "apply_"),
    *("map_", "map2_", "storage", "untyped_storage", "share_memory_", "__deepcopy__"),
    *("__reduce_ex__", "__repr__", "__format__", "from_dlpack", "asarray"),
}
_READS_LISTS = {"tensor", "as_tensor", "new_tensor", "new"}


class WriteRecorder(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.histories: WeakKeyDictionary[UntypedStorage, StorageHistory] = WeakKeyDictionary()
        self._in_memory: WeakKeyDictionary[UntypedStorage, StorageHistory] = WeakKeyDictionary()
        """The least recently used comes first."""
        self._mapped: WeakKeyDictionary[UntypedStorage, list[KeptArgument]] = WeakKeyDictionary()
        self._in_own_code = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            hook = nn.modules.module.register_module_parameter_registration_hook
            stack.enter_context(hook(lambda _, __, weight: self._note_weights([weight])))
            for owner, name in ((threading.Thread, "start"), (ThreadPoolExecutor, "submit")):
                stack.enter_context(patched(owner, name, self._keeping_all(getattr(owner, name))))
            stack.enter_context(_DirectAccess(self))
            stack.enter_context(self)
            yield

    def _keeping_all(self, start: Callable[..., Any]) -> Callable[..., Any]:
        thread = threading.current_thread()

        def started(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread:
                self.keep(list(self.histories))
            return start(*args, **kwargs)

        return started

    def keep(self, storages: Iterable[UntypedStorage]) -> None:
        """Restores these storages, and never frees them again."""
        if self._in_own_code:
            return
        with self._own_code():
            self._keep(storages)

    def _keep(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if storage in self.histories:
                self._restore(storage)
                del self.histories[storage], self._in_memory[storage]

    def abandon(self) -> None:
        """After an error, makes every tensor safe to read, without computing the whole model."""
        for storage in list(self.histories):
            self._restore(storage, contents=False)

    def free(self, storage: UntypedStorage) -> None:
        if (history := self._in_memory.get(storage)) is None:
            return
        if not storage.resizable():
            self._keep([storage])
            return
        del self._in_memory[storage]
        history.checksum = replay.checksum(storage)
        storage.resize_(0)

    def _restore(self, storage: UntypedStorage, contents: bool = True) -> None:
        history = self.histories[storage]
        if self._in_memory.pop(storage, None) is None:
            storage.resize_(history.nbytes)
            if contents:
                storage.copy_(replay.recompute(history))
            history.checksum = None
        self._in_memory[storage] = history

    def _make_room(self, needed: list[UntypedStorage]) -> None:
        """Other tensors are mostly an initializer's temporaries, which it will soon use again."""
        for of_weights, most in ((True, _WEIGHTS_IN_MEMORY), (False, _OTHERS_IN_MEMORY)):
            alike = [s for s, history in self._in_memory.items() if history.is_weight == of_weights]
            for storage in alike[:-most]:
                if storage not in needed:
                    self.free(storage)

    def tracked(self, nest: Any) -> list[UntypedStorage]:
        """The storages with a history, once for each of these tensors that uses one."""
        return [storage for storage in _storages(nest) if storage in self.histories]

    def _note_weights(self, tensors: Iterable[Any]) -> None:
        for storage in self.tracked([each for each in tensors if isinstance(each, nn.Parameter)]):
            self.histories[storage].is_weight = True

    @contextmanager
    def _own_code(self) -> Iterator[None]:
        self._in_own_code = True
        try:
            yield
        finally:
            self._in_own_code = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._in_own_code:
            return func(*args, **(kwargs or {}))
        with self._own_code():
            return self._operator(func, args, kwargs or {})

    def _operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = short_name(func), leaves((args, kwargs))
        used = self.tracked(given)
        if name in _CHANGES_STORAGE or func.namespace != "aten" or not all(map(_is_plain, given)):
            self._keep(used)
            return func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _METADATA:
            with self._allocated(used):
                return func(*args, **kwargs)
        self._note_weights(given)
        written = _storages(written_arguments(func, args, kwargs))
        for kept in (each for storage in written for each in self._mapped.pop(storage, ())):
            kept.values = kept.values.clone()
        if name.startswith("new_") or name.endswith("_like"):
            with self._allocated(used):
                return self._record(func, args, kwargs, [], written)
        overwrites = name in _OVERWRITES and bool(used) and used[:1] == written
        overwrites = overwrites and used[0] not in used[1:] and self._covers_storage(args[0])
        for position, storage in enumerate(used):
            self._restore(storage, contents=position > 0 or not overwrites)
        self._make_room(used)
        return self._record(func, args, kwargs, used[overwrites:], written)

    def _covers_storage(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and tensor.nbytes == self.histories[storage_of(tensor)].nbytes

    @contextmanager
    def _allocated(self, storages: list[UntypedStorage]) -> Iterator[None]:
        """A view checks its storage's size. Memory that is never touched costs nothing."""
        freed = [storage for storage in storages if storage not in self._in_memory]
        for storage in freed:
            storage.resize_(self.histories[storage].nbytes)
        try:
            yield
        finally:
            for storage in freed:
                storage.resize_(0)

    def _record(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        read: list[UntypedStorage],
        written: list[UntypedStorage],
    ) -> Any:
        rng = _generator_state(func, leaves((args, kwargs)))
        result = func(*args, **kwargs)
        changed = [storage for storage in written if storage in self.histories]
        # A replay would change an argument that was kept, or find a storage of another size.
        if changed != written or any(s.nbytes() != self.histories[s].nbytes for s in changed):
            self._keep(changed)
            return result
        given = _storages((args, kwargs))
        created = {
            position: storage_of(each)
            for position, each in enumerate(leaves(result))
            if _can_free(each) and storage_of(each) not in given
        }
        if not (created or changed):
            return result
        needs = [write for storage in read if (write := self.histories[storage].last_write)]
        write = RecordedWrite(func, map_leaves(self._described, (args, kwargs)), needs, rng)
        for position, storage in created.items():
            replay.clear_if_uninitialized(func, storage)
            write.creates[position] = StorageHistory(storage.nbytes())
            self.histories[storage] = self._in_memory[storage] = write.creates[position]
        for storage in (*changed, *created.values()):
            self.histories[storage].last_write = write
        self._make_room([*given, *created.values()])
        return result

    def _described(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (history := self.histories.get(storage_of(leaf))) is not None:
            return StorageView.of(leaf, history)
        if not is_mapped(leaf):
            return KeptArgument(_copy(leaf))
        kept = KeptArgument(leaf.detach())
        self._mapped.setdefault(storage_of(leaf), []).append(kept)
        return kept


class _DirectAccess(TorchFunctionMode):
    """Notices the calls that reach a tensor's memory without an operator."""

    def __init__(self, recorder: WriteRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _BYPASSES_OPERATORS:
            self._recorder.keep(self._recorder.tracked((args, kwargs)))
        elif name in _READS_LISTS:
            lists = [each for each in args if isinstance(each, list | tuple)]
            self._recorder.keep(self._recorder.tracked(lists))
        return func(*args, **(kwargs or {}))


def _storages(nest: Any) -> list[UntypedStorage]:
    tensors = (each for each in leaves(nest) if isinstance(each, Tensor))
    return [storage_of(tensor) for tensor in tensors if has_own_storage(tensor)]


def _is_plain(leaf: Any) -> bool:
    """Whether a replay can reproduce this argument."""
    if not isinstance(leaf, Tensor):
        return True
    ordinary = not (leaf.is_conj() or leaf.is_neg() or leaf.is_quantized or leaf.is_nested)
    return has_own_storage(leaf) and ordinary and leaf.device.type in ("cpu", "meta")


def _can_free(result: Any) -> bool:
    if not (isinstance(result, Tensor) and result.device.type == "cpu" and _is_plain(result)):
        return False
    return storage_of(result).nbytes() >= SMALLEST_BYTES and storage_of(result).resizable()


def _generator_state(func: Any, given: list[Any]) -> tuple[torch.Generator, Tensor] | None:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    own = (each for each in given if isinstance(each, torch.Generator))
    generator = next(own, torch.default_generator)
    return generator, generator.get_state()


def _copy(tensor: Tensor) -> Tensor:
    """A copy in which an expanded dimension still takes no memory."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor.detach()[once].clone().expand(tensor.shape)
