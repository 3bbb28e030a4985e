"""The user's weights. Reading a graph needs only their types, so no value is loaded until it is asked for."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from ..._base.errors import ReadError, UsageError
from .dtypes import respell_dtype
from .program import Shaped


class Weights:
    def __init__(self, weights: Mapping[str, Any] | str | os.PathLike[str] | None) -> None:
        self._file: Any = None
        self._mapping: Mapping[str, Any] = {}
        if isinstance(weights, str | os.PathLike):
            self._path = os.path.abspath(weights)
            self._file = self._open()
        elif isinstance(weights, Mapping):
            self._mapping = weights
        elif weights is not None:
            raise UsageError(
                f"weights must be a mapping or a .safetensors path, not {type(weights).__name__}"
            )
        self.names = frozenset(self._file.keys() if self._file else self._mapping)

    def type(self, name: str) -> Shaped:
        if self._file:
            header = self._file.get_slice(name)
            return Shaped(header.get_dtype().lower(), tuple(header.get_shape()))
        value = self.value(name)
        return Shaped(respell_dtype(str(value.dtype).removeprefix("torch.")), tuple(value.shape))

    def value(self, name: str) -> torch.Tensor:
        if self._file:
            # A mapping of its own, so that the pages are released with the tensor.
            return self._open().get_tensor(name)  # type: ignore[no-any-return]
        value = self._mapping[name]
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

    def _open(self) -> Any:
        try:
            return safe_open(self._path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise ReadError(
                f"cannot read the weights as a .safetensors file: {error}", source=self._path
            ) from error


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

    def on_file(self) -> tuple[str, Mapping[str, str]] | None:
        """The user's file and its key for each name, from which the runtime streams values."""
        keys = {name: source for name, source in self._sources.items() if isinstance(source, str)}
        return (self._weights._path, keys) if self._weights._file else None

    def __getitem__(self, name: str) -> torch.Tensor:
        source = self._sources[name]
        return self._weights.value(source) if isinstance(source, str) else source

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
