"""The element types of a signature, and their names in NumPy, torch and safetensors."""

import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from .signature import TensorType

# NumPy and torch agree on these.
LONG_NAMES = {
    "bool": "bool",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}

NUMPY: dict[str, np.dtype[Any]] = {
    short: np.dtype(ml_dtypes.bfloat16 if short == "bf16" else long) for short, long in LONG_NAMES.items()
}

FLOATS = frozenset({"f16", "bf16", "f32", "f64"})


def name_of(dtype: Any) -> str:
    """The short name of a NumPy or torch dtype, or its own name if a module cannot hold it."""
    long = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return SHORT_NAMES.get(long, long)


def type_of(tensor: Any) -> TensorType:
    return TensorType(name_of(tensor.dtype), tuple(tensor.shape))


def static_shape(tensor_type: TensorType) -> tuple[int, ...]:
    return tuple(int(size) for size in tensor_type.shape)


def byte_count(tensor_type: TensorType) -> int:
    return math.prod(static_shape(tensor_type)) * NUMPY[tensor_type.dtype].itemsize


def spell(tensor_type: TensorType) -> str:
    return f"{tensor_type.dtype}[{', '.join(map(str, tensor_type.shape))}]"


def spell_names(names: Iterable[object], most: int = 6) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
