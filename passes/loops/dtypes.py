"""Element types, by the names that signatures use."""

SIZES = {
    **{"bool": 1, "u8": 1, "i8": 1, "u16": 2, "i16": 2, "f16": 2, "bf16": 2},
    **{"u32": 4, "i32": 4, "f32": 4, "u64": 8, "i64": 8, "f64": 8},
}


def is_float(dtype: str) -> bool:
    return dtype in ("f16", "bf16", "f32", "f64")


def is_half(dtype: str) -> bool:
    return dtype in ("f16", "bf16")


def is_unsigned(dtype: str) -> bool:
    return dtype[0] == "u" or dtype == "bool"


def computed(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in: halves only exist in memory."""
    return "f32" if is_half(dtype) else dtype


def limits(dtype: str) -> tuple[float, float]:
    if is_float(dtype):
        return float("-inf"), float("inf")
    bits = 1 if dtype == "bool" else 8 * SIZES[dtype]
    return (0, 2**bits - 1) if is_unsigned(dtype) else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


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
        return f"i{8 * min(8, max(2 * SIZES[unsigned], SIZES[signed]))}"
    return max(left, right, key=SIZES.__getitem__)
