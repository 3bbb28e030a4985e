"""What a model changes in Python while it is traced, which a compiled graph would not change again."""

import array
import functools
import io
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._base.dtypes import spell_names
from ..._base.errors import CaptureError
from .reachable import PLAIN, attributes_of, is_users, joined, reachable, variables_of

_ABSENT = object()


@dataclass
class _Saved:
    """`read` gives the object's entries, or else one value for all of it. `write` puts either back."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None

    def __post_init__(self) -> None:
        self.contents = self.read()

    def changes(self) -> list[str]:
        before, after = self.contents, self.read()
        if isinstance(before, dict):
            keys = [k for k in before | after if not _same(before.get(k, _ABSENT), after.get(k, _ABSENT))]
            # An order that changes, as that of a cache does, is state too.
            return [joined(self.path, key) for key in keys] or [self.path] * (list(before) != list(after))
        if isinstance(before, list):
            return [] if len(before) == len(after) and all(map(_same, before, after)) else [self.path]
        return [] if before == after else [self.path]


class PythonState:
    """A snapshot of every mutable object that can be reached from `roots`, whose keys are their names."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._saved: list[_Saved] = []
        self._arrays: list[tuple[np.ndarray, _Saved]] = []
        # Their state cannot be read, so only a second call can show whether the model takes from them.
        self.iterators: list[str] = []
        for path, value in reachable(roots):
            self._saved += _snapshots(path, value)
            if isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append(
                    (value, _Saved(path, value.tobytes, functools.partial(_write_array, value)))
                )
            elif issubclass(type(value), Iterator) and not isinstance(value, io.IOBase):
                self.iterators.append(path)

    def restore(self) -> list[str]:
        """Undoes every change since the snapshot, and names what had changed."""
        return self.restore_objects() + self.restore_arrays()

    def restore_objects(self) -> list[str]:
        return _restore(self._saved)

    def restore_arrays(self) -> list[str]:
        return _restore([saved for _, saved in self._arrays])

    def unshare(self, tensors: Iterable[Any]) -> None:
        """Gives memory of their own to those of a trace's tensors that restoring an array would change."""
        spans = [np.lib.array_utils.byte_bounds(held) for held, saved in self._arrays if saved.changes()]
        for tensor in tensors if spans else ():
            if type(tensor) is Tensor and any(low <= tensor.data_ptr() < high for low, high in spans):
                tensor.data = tensor.detach().clone()


def _restore(snapshots: Sequence[_Saved]) -> list[str]:
    changed = []
    for saved in snapshots:
        if changes := saved.changes():
            changed += changes
            if saved.write is not None:
                saved.write(saved.contents)
    # A recurrent net lists its own weights again whenever they are swapped for a trace.
    changed = [name for name in changed if "_flat_weight" not in name]
    return list(dict.fromkeys("hooks" if "_forward_hooks" in name else name for name in changed))


def forgotten_state(owner: str, names: Sequence[str], remedy: str = "") -> CaptureError:
    return CaptureError(
        f"{owner} keeps state between calls in Python attributes ({spell_names(names)}), which compiled "
        f"code would forget\n  try: hold it in a buffer of fixed shape (register_buffer){remedy}"
    )


def _snapshots(path: str, value: Any) -> Iterator[_Saved]:
    kind = type(value)
    if issubclass(kind, dict):
        # A subclass's own `items` may do anything, such as import every model of transformers.
        items: Any = OrderedDict.items if issubclass(kind, OrderedDict) else dict.items
        yield _Saved(path, lambda: dict(items(value)), functools.partial(_write_entries, value))
    elif issubclass(kind, list | deque):
        yield _Saved(path, lambda: list(value), functools.partial(_write_items, value))
    elif issubclass(kind, set):
        yield _Saved(path, value.copy, lambda old: value.symmetric_difference_update(value ^ old))
    elif issubclass(kind, bytearray | array.array):
        yield _Saved(path, lambda: value[:], functools.partial(value.__setitem__, slice(None)))
    elif (state := _generator_state(value)) is not None:
        # Other threads may draw from it too, so it is not wound back.
        yield _Saved(path, lambda: pickle.dumps(state()), None)
    elif kind is FunctionType and is_users(value):
        yield _Saved("", functools.partial(variables_of, value), functools.partial(_write_variables, value))
    yield _Saved(path, functools.partial(attributes_of, value), functools.partial(_write_attributes, value))


def _generator_state(value: Any) -> Callable[[], Any] | None:
    """What reads the state of one of Python's or NumPy's sources of random numbers."""
    if value is random or type(value) is random.Random:
        return value.getstate
    if value is np or value is np.random or type(value) is np.random.RandomState:
        return (np.random if value is np else value).get_state
    return (lambda: value.bit_generator.state) if type(value) is np.random.Generator else None


def _write_entries(mapping: dict[Any, Any], old: dict[Any, Any]) -> None:
    mapping.clear()
    for key, value in old.items():  # A Counter's `update` would add.
        mapping[key] = value


def _write_items(items: list[Any] | deque[Any], old: list[Any]) -> None:
    items.clear()
    items.extend(old)


def _write_array(values: np.ndarray, old: bytes) -> None:
    if not values.dtype.hasobject:
        values[...] = np.frombuffer(old, values.dtype).reshape(values.shape)


def _write_attributes(owner: Any, old: dict[str, Any]) -> None:
    """Past any `__setattr__` of the owner's own."""
    base: Any = next(kind for kind in (type, ModuleType, object) if isinstance(owner, kind))
    now = attributes_of(owner)
    for name in now.keys() - old.keys():
        base.__delattr__(owner, name)
    for name, value in old.items():
        if now.get(name, _ABSENT) is not value:
            base.__setattr__(owner, name, value)


def _write_variables(function: FunctionType, old: dict[str, Any]) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in variables_of(function) | old:
        if name in cells and name in old:
            cells[name].cell_contents = old[name]
        elif name in cells:
            del cells[name].cell_contents
        elif name in old:
            function.__globals__[name] = old[name]
        else:
            del function.__globals__[name]


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, PLAIN) and first == second)


class Buffers:
    """The buffers of a module and its children, as they were before a call."""

    def __init__(self, root: nn.Module) -> None:
        self._buffers = [
            (module._buffers, *item) for module in root.modules() for item in module._buffers.items()
        ]

    def store(self, results: Sequence[Any]) -> list[Any]:
        """Turns each assignment to a buffer into a write to it, and returns `results` out of harm's way."""
        writes = []
        for buffers, name, old in self._buffers:
            new = buffers.get(name)
            if old is None or new is None or new is old or old.dtype != new.dtype or old.dim() != new.dim():
                continue
            if all(statically_known_true(a == b) for a, b in zip(old.shape, new.shape, strict=True)):
                writes.append((old, new.clone()))
                buffers[name] = old
        if writes:
            results = [result.clone() if isinstance(result, Tensor) else result for result in results]
        for old, new in writes:
            old.copy_(new)
        return list(results)
