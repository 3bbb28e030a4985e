"""Calls LLVM's names for instructions that no arithmetic operation reaches."""

from ..codegen.writer import Value, Writer, mlir_type, names, types
from ..loops import dtypes


def as_vector_of(w: Writer, value: Value, dtype: str) -> Value:
    """The same bits as lanes of another size."""
    assert value.width is not None
    width = value.width * dtypes.bits(value.dtype) // dtypes.bits(dtype)
    if mlir_type(dtype, width) == value.type:
        return Value(value.name, dtype, width)
    return w.pure(f"llvm.bitcast {value} : {value.type} to {mlir_type(dtype, width)}", dtype, width)


def opaque(w: Writer, whole: Value) -> Value:
    """The same number, of which LLVM knows nothing."""
    return w.op(f'llvm.inline_asm "", "=r,0" {whole} : ({whole.type}) -> {whole.type}', whole.dtype)


def call(w: Writer, name: str, dtype: str, width: int | None, *operands: Value) -> Value:
    signature = f"({types(operands)}) -> {mlir_type(dtype, width)}"
    return w.op(f'llvm.call_intrinsic "llvm.{name}"({names(operands)}) : {signature}', dtype, width)
