"""The user's weights. Reading a graph needs only their types, so no value is loaded until it is asked for."""

import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from ..._base.dtypes import NUMPY, static_shape
from ..._base.errors import LoadError, ReadError, UsageError
from ..._runtime import checkpoint_names
from ..._runtime import weights as files
from ..._runtime.archive import Stored
from ..._runtime.tensors import as_array
from .dtypes import respell_dtype
from .program import Shaped


class Weights:
    def __init__(self, weights: files.Weights | None) -> None:
        try:
            self._values = {} if weights is None else files.open_checkpoint(weights)
        except LoadError as error:
            raise ReadError(str(error)) from error
        self._keys = {key: key for key in self._values}
        self._converted: dict[str, str] = {}

    @property
    def names(self) -> Set[str]:
        return self._keys.keys()

    def match_names(self, weights: Sequence[Sequence[str]]) -> str | None:
        """Takes on the graph's names where a prefix is all that differs, and says so."""
        try:
            renamed, note = checkpoint_names.matched(self._keys, weights)
        except LoadError as error:
            raise ReadError(str(error)) from error
        taken = set(renamed.values())
        self._keys = {key: key for key in self._values if key not in taken} | renamed
        return note

    def convert(self, name: str, dtype: str) -> None:
        self._converted[name] = dtype

    def stored(self, name: str) -> Stored | None:
        value = self._values[self._keys[name]]
        return value if isinstance(value, Stored) and name not in self._converted else None

    def type(self, name: str) -> Shaped:
        value = self._values[self._keys[name]]
        if isinstance(value, Stored):
            return Shaped(value.type.dtype, value.type.shape)
        tensor = self._as_tensor(name, value)
        return Shaped(respell_dtype(str(tensor.dtype).removeprefix("torch.")), tuple(tensor.shape))

    def value(self, name: str) -> torch.Tensor:
        tensor = self._as_tensor(name, self._values[self._keys[name]])
        if name in self._converted:
            return _from_array(files.converted(as_array(tensor), self._converted[name], name))
        return tensor

    @staticmethod
    def _as_tensor(name: str, value: Any) -> torch.Tensor:
        if isinstance(value, Stored):
            if value.type.dtype == "c64":
                return torch.frombuffer(bytearray().join(value.chunks()), dtype=torch.complex64).view(
                    static_shape(value.type)
                )
            if value.type.dtype not in NUMPY:
                raise ReadError(f"the weight {name} has the type {value.type.dtype}, which is not supported")
            value = files.in_memory(value)
        if isinstance(value, torch.Tensor):
            return value.detach()
        try:
            return (
                _from_array(value) if isinstance(value, np.ndarray | np.generic) else torch.as_tensor(value)
            )
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"the weight {name} must be a tensor or an array, not {type(value).__name__}"
            ) from None


def _from_array(array: Any) -> torch.Tensor:
    array = np.asarray(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.name == "bfloat16":
        return _from_array(array.view(np.int16)).view(torch.bfloat16)
    with warnings.catch_warnings(action="ignore"):  # Read-only arrays are fine: weights are never written.
        return torch.from_numpy(array.copy() if any(stride < 0 for stride in array.strides) else array)


class KnownValues(Mapping[str, torch.Tensor]):
    """Each weight whose value the dump holds or the user gave, under the graph's name for it."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._sources: dict[str, str | torch.Tensor] = {}

    def set(self, name: str, source: str | torch.Tensor) -> None:
        self._sources[name] = source

    def discard(self, name: str) -> None:
        self._sources.pop(name, None)

    def on_file(self) -> Mapping[str, Stored]:
        """What the runtime can stream from the user's files."""
        found = (
            (name, self._weights.stored(key)) for name, key in self._sources.items() if isinstance(key, str)
        )
        return {name: stored for name, stored in found if stored}

    def __getitem__(self, name: str) -> torch.Tensor:
        source = self._sources[name]
        return self._weights.value(source) if isinstance(source, str) else source

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
