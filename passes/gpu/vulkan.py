"""The instructions that SPIR-V spells in its own way.

Global memory is reached through device addresses, which `maxStorageBufferRange` does not limit.
"""

from collections.abc import Sequence

from ..codegen import division
from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value, mlir_type, names
from ..loops import dtypes, halves
from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, apply, bitcast, select
from .emitter import GpuEmitter

_FUNCTIONS = {"round": "RoundEven", "abs": "FAbs"}
_ATOMICS = {"add": "IAdd", "max": "SMax", "min": "SMin"}


class VulkanEmitter(GpuEmitter):
    # MLIR merges two sides that differ only in their operands, and its SPIR-V then always takes the first's.
    has_else = False

    def select(self, test: Value, yes: Value, no: Value) -> Value:
        # MLIR folds a broadcast test of arith.select into a scalar one, which SPIR-V 1.3 does not allow.
        test, yes, no = self.alike(test, yes, no)
        if test.width is None:
            return super().select(test, yes, no)
        return self.pure(f"spirv.Select {test}, {yes}, {no} : {test.type}, {yes.type}", yes.dtype, yes.width)

    def _compute(self, expr: Expr) -> Value:
        if expr.op == "exact_div":
            return self.value(division.quotient(*expr.args))
        is_whole = expr.op in ("floor", "ceil", "trunc") or (
            expr.op == "cast" and not dtypes.is_float(expr.dtype)
        )
        if is_whole and (ratio := expr.args[0]).op == "div" and dtypes.is_float(ratio.dtype):
            # The last place of the quotient decides a whole unit of the result.
            return self.value(Rewriter(exprs={ratio: apply("exact_div", *ratio.args)})(expr))
        if expr.op in ("trunc", "round") and expr.dtype == "f64":
            return self.value(_by_floor(expr.op, expr.args[0]))
        return super()._compute(expr)

    def encode(self, value: Value, dtype: str) -> Value:
        if self.stored_dtype(dtype) != "f16":
            return super().encode(value, dtype)
        # IREE 3.14 cannot ask for a rounding mode, and some drivers' own conversion rounds towards zero.
        return self.value(bitcast(halves.half_to_bits(self.wrap(value), dtype), dtype))

    def pack_halves(self, pair: Sequence[Value], dtype: str) -> Value:
        """The operands of matrix instructions are exact in `dtype`, so the rounding mode does not matter."""
        if dtype == "f16":
            both = convert(self, self.from_elements(pair), "f16")
            return self.pure(f"spirv.Bitcast {both} : vector<2xf16> to i32", "i32")
        low, high = (bitcast(self.wrap(each), "u32") for each in pair)
        return self.bits_as(self.value(apply("shr", low, 16) | high & 0xFFFF0000), "i32")

    def pointer(self, address: Value, pointee: str) -> tuple[str, str]:
        kind = f"!spirv.ptr<{pointee}, PhysicalStorageBuffer>"
        return self.op(f"spirv.ConvertUToPtr {address} : i64 to {kind}", "i64").name, kind

    def _global(self, buffer: Buffer, offset: Value, width: int | None) -> tuple[str, str]:
        """The pointer, and what follows the operands of an access through it."""
        if width is not None:
            # A misaligned vector faults on CUDA but not on lavapipe, where this makes it a wrong result.
            offset = operation(self, "and", offset, self.constant(-width, "i32"))
        pointee = mlir_type(self.stored_dtype(buffer.dtype), width)
        alignment = min(16, (width or 1) * dtypes.SIZES[buffer.dtype])
        return self.pointer(self.byte_address(buffer, offset), pointee)[
            0
        ], f'["Aligned", {alignment}] : {pointee}'

    def load_global(self, buffer: Buffer, offset: Value, width: int | None) -> Value:
        pointer, rest = self._global(buffer, offset, width)
        return self.op(
            f'spirv.Load "PhysicalStorageBuffer" {pointer} {rest}', self.stored_dtype(buffer.dtype), width
        )

    def store_global(self, buffer: Buffer, offset: Value, value: Value) -> None:
        pointer, rest = self._global(buffer, offset, value.width)
        self.line(f'spirv.Store "PhysicalStorageBuffer" {pointer}, {value} {rest}')

    def native(self, name: str, operands: Sequence[Value]) -> Value:
        first = operands[0]
        text = f"spirv.GL.{_FUNCTIONS.get(name, name.capitalize())} {names(operands)} : {first.type}"
        return self.op(text, first.dtype, first.width)

    def exp2(self, x: Value) -> Value:
        return self.native("exp2", [x])

    def barrier(self, orders_global_memory: bool = False) -> None:
        memory = "UniformMemory" if orders_global_memory else "WorkgroupMemory"
        self.line(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, <AcquireRelease|{memory}>")

    def exchange(self, value: Value, distance: int) -> Value:
        operands = f"{value}, {self.constant(distance, 'i32')} : {value.type}, i32"
        return self.op(f"spirv.GroupNonUniformShuffleXor <Subgroup> {operands}", value.dtype)

    def native_atomic(self, reduction: str, address: Value, value: Value) -> bool:
        if value.dtype != "i32" or reduction not in _ATOMICS:
            return False
        pointer, kind = self.pointer(address, "i32")
        self.op(f"spirv.Atomic{_ATOMICS[reduction]} <Device> <None> {pointer}, {value} : {kind}", "i32")
        return True

    def swap(self, address: Value, new: Value) -> Value:
        pointer, kind = self.pointer(address, "i32")
        return self.op(f"spirv.AtomicExchange <Device> <None> {pointer}, {new} : {kind}", "i32")

    def compare_exchange(self, address: Value, expected: Value, new: Value) -> Value:
        pointer, kind = self.pointer(address, "i32")
        text = f"spirv.AtomicCompareExchange <Device> <None> <None> {pointer}, {new}, {expected} : {kind}"
        return self.op(text, "i32")


def _by_floor(rounding: str, x: Expr) -> Expr:
    """Lavapipe 26.2 leaves an f64 above 2**24 as it is when asked to truncate or round it."""
    below = apply("floor", x)
    if rounding == "trunc":
        return select(x < 0, apply("ceil", x), below)
    is_odd = apply("floor", below * 0.5).differs(below * 0.5)
    return select((x - below > 0.5) | (x - below).equals(0.5) & is_odd, apply("ceil", x), below)
