"""The one table of element types. Signatures, the loop IR and safetensors all use its short names."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from .signature import TensorType


@dataclass(frozen=True)
class DType:
    name: str
    kind: Literal["bool", "unsigned", "signed", "float"]
    bits: int  # In memory.
    long_name: str  # NumPy's and torch's.
    scalar_type: int  # Its number in c10::ScalarType, by which the torch dialect passes a dtype.
    mlir: str  # In a tensor of the torch dialect.
    hal: str  # IREE's HalElementType. Its integers have no sign.


TABLE = {
    row.name: row
    for row in (
        DType("bool", "bool", 8, "bool", 11, "i1", "BOOL_8"),
        DType("u8", "unsigned", 8, "uint8", 0, "ui8", "INT_8"),
        DType("u16", "unsigned", 16, "uint16", 27, "ui16", "INT_16"),
        DType("u32", "unsigned", 32, "uint32", 28, "ui32", "INT_32"),
        DType("u64", "unsigned", 64, "uint64", 29, "ui64", "INT_64"),
        DType("i8", "signed", 8, "int8", 1, "si8", "INT_8"),
        DType("i16", "signed", 16, "int16", 2, "si16", "INT_16"),
        DType("i32", "signed", 32, "int32", 3, "si32", "INT_32"),
        DType("i64", "signed", 64, "int64", 4, "si64", "INT_64"),
        DType("f16", "float", 16, "float16", 5, "f16", "FLOAT_16"),
        DType("bf16", "float", 16, "bfloat16", 15, "bf16", "BFLOAT_16"),
        DType("f32", "float", 32, "float32", 6, "f32", "FLOAT_32"),
        DType("f64", "float", 64, "float64", 7, "f64", "FLOAT_64"),
    )
}

LONG_NAMES = {name: row.long_name for name, row in TABLE.items()}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}
NUMPY: dict[str, np.dtype[Any]] = {
    short: np.dtype(getattr(ml_dtypes, long, long)) for short, long in LONG_NAMES.items()
}
FLOATS = frozenset(name for name, row in TABLE.items() if row.kind == "float")
HALVES = frozenset(name for name in FLOATS if TABLE[name].bits == 16)


def name_of(dtype: Any) -> str:
    """The short name of a NumPy or torch dtype, or its own name if a module cannot hold it."""
    long = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return SHORT_NAMES.get(long, long)


def type_of(tensor: Any) -> TensorType:
    return TensorType(name_of(tensor.dtype), tuple(tensor.shape))


def static_shape(tensor_type: TensorType) -> tuple[int, ...]:
    return tuple(int(size) for size in tensor_type.shape)


def byte_count(tensor_type: TensorType) -> int:
    return -(-math.prod(static_shape(tensor_type)) * TABLE[tensor_type.dtype].bits // 8)


def spell(tensor_type: TensorType) -> str:
    return f"{tensor_type.dtype}[{', '.join(map(str, tensor_type.shape))}]"


def spell_names(names: Iterable[object], most: int = 6) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
