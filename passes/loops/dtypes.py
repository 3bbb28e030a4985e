"""Arithmetic on element types, by the names that signatures use."""

from ..._base.dtypes import FLOATS, HALVES, TABLE

SIZES = {name: row.bits // 8 for name, row in TABLE.items()}  # In bytes.


def bits(dtype: str) -> int:
    return TABLE[dtype].bits


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def is_half(dtype: str) -> bool:
    return dtype in HALVES


def is_unsigned(dtype: str) -> bool:
    return dtype in TABLE and TABLE[dtype].kind in ("unsigned", "bool")


def computed(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in: halves only exist in memory."""
    return "f32" if is_half(dtype) else dtype


def limits(dtype: str) -> tuple[float, float]:
    if is_float(dtype):
        return float("-inf"), float("inf")
    count = 2 if dtype == "bool" else 2 ** bits(dtype)
    return (0, count - 1) if is_unsigned(dtype) else (-count // 2, count // 2 - 1)


def category(dtype: str) -> int:
    return 2 if is_float(dtype) else 0 if dtype == "bool" else 1


def promote(left: str, right: str) -> str:
    """As torch.promote_types."""
    if left == right or category(left) != category(right):
        return max(left, right, key=category)
    if is_half(left) and is_half(right):
        return "f32"
    if is_unsigned(left) != is_unsigned(right):
        unsigned, signed = (left, right) if is_unsigned(left) else (right, left)
        return f"i{min(64, max(2 * bits(unsigned), bits(signed)))}"
    return max(left, right, key=bits)
