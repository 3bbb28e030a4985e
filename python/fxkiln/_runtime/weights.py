"""Decides where each weight of a module comes from, and checks it against the signature."""

import contextlib
import functools
import os
import threading
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np

from .._base import dtypes, machine
from .._base.encodings import Encoding, NarrowWeight
from .._base.errors import LoadError, UsageError
from .._base.files import PathLike
from .._base.progress import announce
from .._base.signature import TensorType, Weight
from . import archive, checkpoint_files, checkpoint_names
from .archive import Stored, WeightFile
from .tensors import as_array, as_bytes

Weights = Mapping[str, Any] | PathLike | Sequence[Mapping[str, Any] | PathLike]

# Larger snapshots go to disk, where they do not count against the process's memory.
_SNAPSHOT_IN_MEMORY_BYTES = 64 << 20


@runtime_checkable
class _PartlyOnFile(Protocol):
    """A mapping of which some values can be streamed from a file, so that none is ever whole in memory."""

    def on_file(self) -> Mapping[str, Stored]: ...


class WeightSet:
    """A module's weights by name. Each is found in some mapping, and only read when it is needed."""

    def __init__(self, declared: Mapping[str, Weight]) -> None:
        self.declared = declared
        self._homes: dict[str, tuple[Mapping[str, Any], str]] = {}
        # The tensors of an encoding are made together, and asked for one after the other.
        self._encoded: tuple[Encoding, dict[str, np.ndarray]] | None = None

    @property
    def missing(self) -> list[str]:
        """By the names that a checkpoint has for them."""
        return missing_from(self.declared, self._homes)

    def filled_from(self, values: Mapping[str, Any]) -> "WeightSet":
        """This set, with whatever it lacks taken from `values`."""
        if isinstance(values, ChainMap):
            return functools.reduce(WeightSet.filled_from, values.maps, self)
        if isinstance(values, _PartlyOnFile):
            return self.filled_from_file(values.on_file())._filled_from(values)
        return self._filled_from(values)

    def filled_from_file(self, stored: Mapping[str, Stored]) -> "WeightSet":
        return self._filled_from(_Index(stored))

    def _filled_from(self, values: Mapping[str, Any]) -> "WeightSet":
        keys = set(values)
        filled = WeightSet(self.declared)
        for name, weight in self.declared.items():
            key = next((key for key in (name, *_names_of(weight)) if key in keys), None)
            if key is not None:
                filled._homes[name] = (values, key)
        filled._homes.update(self._homes)
        return filled

    @staticmethod
    def from_checkpoint(
        declared: Mapping[str, Weight], checkpoint: Weights, known: Collection[str]
    ) -> "WeightSet":
        """The weights in `checkpoint`, which must replace all of the `known` ones or none."""
        values = _Adapted(open_checkpoint(checkpoint), declared)
        given = WeightSet(declared).filled_from(values)
        given._check_ties(values)
        held = {name for name in known if declared[name].role == "checkpoint"}
        # Mixing two checkpoints, because of a missing or misspelt key, would give wrong numbers silently.
        left = held.difference(given._homes)
        # Counters, positions and masks are buffers that checkpoints come with or without, and never trained.
        if spare := {name for name in left if left != held and declared[name].type.dtype in ("i64", "bool")}:
            values.notes.append(
                f"the given weights lack {dtypes.spell_names(sorted(spare))}; the module's own stay"
            )
            left -= spare
        fills_a_gap = not set(given._homes) <= set(known)
        if left and values and (left != held or not fills_a_gap):
            usable = {key for weight in declared.values() for key in (weight.name, *_names_of(weight))}
            unknown = [key for key in values if key not in usable]
            left = {_source_of(declared[name]).name for name in left}
            raise LoadError(
                f"the given weights lack {dtypes.spell_names(sorted(left))}"
                + (f"; the module has no use for {dtypes.spell_names(unknown)}" if unknown else "")
            )
        for note in values.notes:
            warnings.warn(note, stacklevel=2)
        return given

    def _check_ties(self, values: Mapping[str, Any]) -> None:
        keys = set(values)
        for name, weight in self.declared.items():
            first, *others = [key for key in _names_of(weight) if key in keys] or [name]
            for other in others:
                if not _same(values[first], values[other], name):
                    raise LoadError(f"the module ties {first} to {other}, but the given values differ")

    def check_agrees_with(self, values: Mapping[str, Any], owner: str) -> None:
        for name in set(values).intersection(self._homes):
            home, key = self._homes[name]
            if self.declared[name].role != "seed" and not _same(home[key], values[name], name):
                raise UsageError(
                    f"entry points share weights by name, but {owner} has other values for {name}"
                )

    def merged_with(self, fallback: "WeightSet") -> "WeightSet":
        merged = WeightSet(self.declared)
        merged._homes = fallback._homes | self._homes
        return merged

    @property
    def names(self) -> list[str]:
        return [name for name in self.declared if name in self._homes]

    def value(self, name: str) -> Stored | np.ndarray:
        weight = self.declared[name]
        if name not in self._homes:
            return np.zeros(dtypes.static_shape(weight.type), dtypes.NUMPY[weight.type.dtype])
        values, key = self._homes[name]
        if not self._is_to_encode(name):
            return checked(values[key], name, weight.type)
        assert isinstance(weight, NarrowWeight)
        encoded = self._encoded
        if encoded is None or encoded[0] != weight.encoding or name not in encoded[1]:
            given = checked(values[key], key, weight.source.type)
            verify({key: given} if isinstance(given, Stored) else {})
            source = in_memory(given)
            from . import quantiser  # Only now, for the sake of a cold start.

            encoded = self._encoded = weight.encoding, quantiser.encode(weight.encoding, source)
        return encoded[1].pop(name)

    def _is_to_encode(self, name: str) -> bool:
        return isinstance(self.declared[name], NarrowWeight) and self._homes[name][1] != name

    def array(self, name: str) -> np.ndarray:
        return in_memory(self.value(name))

    def chunks(self, name: str) -> Iterable[Any]:
        return _chunks(self.value(name))

    def on_file(self, *, verified: bool = True) -> dict[str, Stored]:
        """The known weights as bytes in a file. Tensors are copied, so later edits to them change nothing."""
        stored = {
            name: self.value(name)
            for name, (values, _) in self._homes.items()
            if type(values) is _Index and not self._is_to_encode(name)
        }
        on_file = {name: value for name, value in stored.items() if isinstance(value, Stored)}
        verify(on_file if verified else {})
        loose = {name: self.declared[name].type for name in self.names if name not in on_file}
        return on_file | self._snapshot(loose) if loose else on_file

    def _snapshot(self, types: Mapping[str, TensorType]) -> dict[str, Stored]:
        announce("load", "copying weights")
        size = sum(map(dtypes.byte_count, types.values()))
        try:
            with _scratch_file(size) as file:
                archive.write(file, types, self.chunks)
                return archive.index(WeightFile(os.dup(file.fileno()), "the copy of the weights"))
        except OSError as error:
            raise LoadError(
                f"cannot copy {size >> 20} MiB of weights to a temporary file: {error.strerror}\n"
                "  try: set TMPDIR to a directory with more room"
            ) from error


class _Index(dict[str, Stored]):
    """The contents of a file, as opposed to a mapping whose values may be costly to look at."""


def _source_of(weight: Weight) -> Weight:
    return weight.source if isinstance(weight, NarrowWeight) else weight


def _names_of(weight: Weight) -> tuple[str, ...]:
    """In a checkpoint of the source model."""
    return _source_of(weight).name, *_source_of(weight).aliases


def missing_from(declared: Mapping[str, Weight], present: Collection[str]) -> list[str]:
    absent = (weight for name, weight in declared.items() if name not in present and weight.role != "seed")
    return list(dict.fromkeys(_source_of(weight).name for weight in absent))


def require(missing: Collection[str]) -> None:
    if missing:
        raise LoadError(
            f"no values for the weights {dtypes.spell_names(missing)}\n"
            "  try: pass weights= (a mapping, or the path of a checkpoint), or --weights on the command line"
        )


def open_checkpoint(weights: Weights) -> Mapping[str, Any]:
    """Its values are tensors, or where they lie in a file."""
    if isinstance(weights, Mapping):
        return _opened(weights) if isinstance(weights, dict) else weights
    if isinstance(weights, str | os.PathLike):
        parts = checkpoint_files.parts_of(weights)
    elif isinstance(weights, list | tuple):
        parts = [open_checkpoint(each) for each in weights]
    else:
        raise UsageError(f"weights must be a mapping, a path or a list of them, got {type(weights).__name__}")
    merged: dict[str, Any] = {}
    for key, value in (item for part in parts for item in part.items()):
        if key in merged and not _same(merged[key], value, key):
            raise LoadError(f"{key} is in two of the given checkpoints, with different values")
        merged[key] = value
    return merged


def _opened(values: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor subclass, such as torchao's, stands for the tensors inside it."""
    opened: dict[str, Any] = {}
    for key, value in values.items():
        if hasattr(value, "__tensor_flatten__"):
            opened |= _opened(
                {f"{key}.{part}": getattr(value, part) for part in value.__tensor_flatten__()[0]}
            )
        else:
            opened[key] = value
    return opened


def converted(tensor: Stored | np.ndarray, dtype: str, name: str) -> np.ndarray:
    """From another type of float."""
    array = in_memory(tensor)
    with np.errstate(over="ignore"):
        result = array.astype(dtypes.NUMPY[dtype])
    if np.isinf(result).sum() != np.isinf(array).sum():
        raise LoadError(f"weight {name} has values that are too large for {dtype}")
    return result


class _Adapted(Mapping[str, Any]):
    """A checkpoint under a module's names, and in its types of float."""

    def __init__(self, values: Mapping[str, Any], declared: Mapping[str, Weight]) -> None:
        names = [
            (name, *_names_of(weight)) for name, weight in declared.items() if weight.role == "checkpoint"
        ]
        renamed, note = checkpoint_names.matched(values, names)
        taken = set(renamed.values())
        self._values, self._keys = values, {key: key for key in values if key not in taken} | renamed
        self.notes = [note] if note else []
        self._types: dict[str, str] = {}
        for weight in map(_source_of, declared.values()):
            for name in filter(self._keys.__contains__, _names_of(weight)):
                given = values[self._keys[name]]
                dtype = (
                    given.type.dtype
                    if isinstance(given, Stored)
                    else dtypes.name_of(getattr(given, "dtype", ""))
                )
                if dtype != weight.type.dtype and {dtype, weight.type.dtype} <= dtypes.FLOATS:
                    self._types[name] = weight.type.dtype
        if self._types:
            targets = " and ".join(sorted(set(self._types.values())))
            self.notes.append(f"the given {dtypes.spell_names(self._types, 2)} are converted to {targets}")

    def on_file(self) -> Mapping[str, Stored]:
        plain = ((name, self._values[key]) for name, key in self._keys.items() if name not in self._types)
        return {name: value for name, value in plain if isinstance(value, Stored)}

    def __getitem__(self, name: str) -> Any:
        value = self._values[self._keys[name]]
        return converted(_tensor(value, name), self._types[name], name) if name in self._types else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def checked(value: Any, name: str, expected: TensorType) -> Stored | np.ndarray:
    if isinstance(value, bool | int | float) and not expected.shape:
        return np.array(value, dtypes.NUMPY[expected.dtype])
    tensor = _tensor(value, name)
    actual = tensor.type if isinstance(tensor, Stored) else dtypes.type_of(tensor)
    if actual != expected:
        raise LoadError(f"weight {name}: expected {dtypes.spell(expected)}, got {dtypes.spell(actual)}")
    return tensor


def _tensor(value: Any, name: str) -> Stored | np.ndarray:
    try:
        return value if isinstance(value, Stored) else as_array(value)
    except TypeError as error:
        raise LoadError(f"weight {name}: {error}") from error


def in_memory(tensor: Stored | np.ndarray) -> np.ndarray:
    if not isinstance(tensor, Stored):
        return tensor
    data = bytearray().join(tensor.chunks())
    return np.frombuffer(data, dtypes.NUMPY[tensor.type.dtype]).reshape(dtypes.static_shape(tensor.type))


def _chunks(tensor: Stored | np.ndarray) -> Iterable[Any]:
    return tensor.chunks() if isinstance(tensor, Stored) else [as_bytes(tensor)]


def _same(first: Any, second: Any, name: str) -> bool:
    one, other = _tensor(first, name), _tensor(second, name)
    both_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    if both_arrays and np.asarray(one).__array_interface__ == np.asarray(other).__array_interface__:
        return True
    return archive.checksum(_chunks(one)) == archive.checksum(_chunks(other))


def verify(weights: Mapping[str, Stored]) -> None:
    announce("load", "checking weights")
    pending, intact = iter(weights.items()), set[str]()

    def check() -> None:
        with contextlib.suppress(LoadError):  # The loop below raises it in the caller's thread.
            intact.update(name for name, stored in pending if stored.is_intact())

    # Threads pay only for large files, and importing a pool of them would take as long as they save.
    is_large = sum(stored.length for stored in weights.values()) > 1 << 26
    threads = [threading.Thread(target=check) for _ in range(min(machine.core_count(), 8) * is_large)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name, stored in weights.items():
        if name not in intact and not stored.is_intact():
            raise LoadError(f"{stored.file.label} is damaged: the checksum of {name} does not match")


def _scratch_file(size: int) -> BinaryIO:
    if size <= _SNAPSHOT_IN_MEMORY_BYTES and hasattr(os, "memfd_create"):
        return open(os.memfd_create("fxkiln-weights"), "w+b")
    import tempfile  # Only now, for the sake of a cold start.

    return tempfile.TemporaryFile()
