"""The instructions that SPIR-V spells in its own way.

Global memory is reached through device addresses, which `maxStorageBufferRange` does not limit.
"""

from collections.abc import Sequence

from ..codegen.arithmetic import operation
from ..codegen.writer import Value, mlir_type, names
from ..loops import dtypes
from ..loops.buffer import Buffer
from .emitter import GpuEmitter

_FUNCTIONS = {"round": "RoundEven", "abs": "FAbs"}
_ATOMICS = {"add": "IAdd", "max": "SMax", "min": "SMin"}


class VulkanEmitter(GpuEmitter):
    pair_as_word = "spirv.Bitcast {} : vector<2xf16> to i32"
    # MLIR merges two sides that differ only in their operands, and its SPIR-V then always takes the first's.
    has_else = False

    def select(self, test: Value, yes: Value, no: Value) -> Value:
        # MLIR folds a broadcast test of arith.select into a scalar one, which SPIR-V 1.3 does not allow.
        test, yes, no = self.alike(test, yes, no)
        if test.width is None:
            return super().select(test, yes, no)
        return self.pure(f"spirv.Select {test}, {yes}, {no} : {test.type}, {yes.type}", yes.dtype, yes.width)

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

    def barrier(self) -> None:
        self.line("spirv.ControlBarrier <Workgroup>, <Workgroup>, <AcquireRelease|WorkgroupMemory>")

    def exchange(self, value: Value, distance: int) -> Value:
        operands = f"{value}, {self.constant(distance, 'i32')} : {value.type}, i32"
        return self.op(f"spirv.GroupNonUniformShuffleXor <Subgroup> {operands}", value.dtype)

    def native_atomic(self, reduction: str, address: Value, value: Value) -> bool:
        if value.dtype != "i32" or reduction not in _ATOMICS:
            return False
        pointer, kind = self.pointer(address, "i32")
        self.op(f"spirv.Atomic{_ATOMICS[reduction]} <Device> <None> {pointer}, {value} : {kind}", "i32")
        return True

    def compare_exchange(self, address: Value, expected: Value, new: Value) -> Value:
        pointer, kind = self.pointer(address, "i32")
        text = f"spirv.AtomicCompareExchange <Device> <None> <None> {pointer}, {new}, {expected} : {kind}"
        return self.op(text, "i32")
