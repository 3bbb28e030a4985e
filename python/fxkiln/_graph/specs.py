"""How a source describes its inputs, its weights and where its nodes came from."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._base import dtypes
from .._base.signature import Size, TensorType

DTYPES: dict[str, torch.dtype] = {short: getattr(torch, long) for short, long in dtypes.LONG_NAMES.items()}
DTYPE_NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}
HALF = tuple(DTYPES[name] for name in sorted(dtypes.HALVES))
# The dtype of each part of a complex number.
COMPLEX_PARTS = {"complex32": "f16", "complex64": "f32", "complex128": "f64"}

RANDOM_STATE = "fxkiln.random_state"


def dtype_name(dtype: torch.dtype) -> str:
    """The signature's name for `dtype`, or PyTorch's for one that fxkiln lacks."""
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor input. Its layout decides only what `as_strided` reads and which reshapes alias."""

    name: str
    type: TensorType
    strides: tuple[Size, ...] | None = None
    storage_offset: int = 0


@dataclass(frozen=True)
class IntSpec:
    name: str
    value: Size


@dataclass(frozen=True)
class ConstantSpec:
    name: str
    value: Any


InputSpec = TensorSpec | IntSpec | ConstantSpec


@dataclass(frozen=True)
class WeightSpec:
    name: str
    type: TensorType
    aliases: tuple[str, ...] = ()
    strides: tuple[Size, ...] | None = None
    role: Literal["checkpoint", "constant", "seed"] = "checkpoint"


@dataclass(frozen=True)
class Origin:
    """A node of the source, its place in `file`, and what the source says of the model's code."""

    node: str
    file: str
    line: int
    model: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place} (node {self.node}{f', {self.model}' if self.model else ''})"
