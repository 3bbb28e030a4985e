"""How a source describes its inputs, its weights and where its nodes came from."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._base.signature import Size, TensorType

DTYPES: dict[str, torch.dtype] = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
DTYPE_NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}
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
