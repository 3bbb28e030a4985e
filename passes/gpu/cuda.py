"""The instructions that CUDA spells in its own way."""

from collections.abc import Callable, Sequence

from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value, mlir_type, names, types
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.expr import Expr
from ..loops.index import Index
from .emitter import GpuEmitter
from .instructions import GpuInstruction
from .lanes import is_multiple, lane_of
from .shared import Shared

_REGISTERS = {"f32": "f", "i32": "r", "u32": "r", "i64": "l", "u64": "l", "f64": "d"}
_LONGEST_OFFSET = 2**20
_INTRINSICS = {"round": "rint", "abs": "fabs"}
_ATOMICS = {
    ("add", "f32"): "add.f32",
    ("add", "f64"): "add.f64",
    ("add", "i32"): "add.s32",
    ("add", "i64"): "add.u64",
    **{(name, f"i{bits}"): f"{name}.s{bits}" for name in ("max", "min") for bits in (32, 64)},
}


class CudaEmitter(GpuEmitter):
    # Left to itself, ptxas spills a few registers to fit one more workgroup on a processor.
    attributes = ("nvvm.minctasm = 1 : i32",)

    def ptx(
        self,
        text: str,
        operands: Sequence[Value],
        results: Sequence[str] = (),
        pure: bool = False,
        initial: Sequence[Value] = (),
    ) -> list[Value]:
        """`$n` in the text numbers the results, then the operands. The results start as `initial`."""
        constraints = [*(f"={_REGISTERS[r]}" for r in results), *(_REGISTERS[o.dtype] for o in operands)]
        constraints += map(str, range(len(initial)))
        operands = [*operands, *initial]
        text += "" if text.startswith("{") else ";"
        effects, clobbers = ("", []) if pure else ("has_side_effects ", ["~{memory}"])
        listed = ", ".join(map(mlir_type, results))
        returned = f"!llvm.struct<({listed})>" if len(results) > 1 else listed or "()"
        call = f'llvm.inline_asm {effects}"{text}", "{",".join(constraints + clobbers)}" {names(operands)}'
        call += f" : ({types(operands)}) -> {returned}"
        if not results:
            self.line(call)
            return []
        whole = self.op(call, results[0])
        if len(results) == 1:
            return [whole]
        return [self.op(f"llvm.extractvalue {whole}[{n}] : {returned}", r) for n, r in enumerate(results)]

    def named(self, name: str, value: Value, extent: int) -> Index:
        """A variable that stands for an i32, which the caller promises is in [0, extent)."""
        variable = self.variable(name, extent)
        self.known[variable] = value
        return variable.index

    def will_write(self, buffer: Buffer) -> None:
        """For a buffer that only PTX of the caller's own writes."""
        self._written.add(buffer.storage)

    def _global(self, buffer: Buffer, offset: Value, width: int | None) -> str:
        name, memref = self.memref(buffer)
        place = f"{name}[{convert(self, offset, 'index')}]"
        if width is None:
            return f"{place} : {memref}"
        alignment = min(16, width * dtypes.SIZES[buffer.dtype])
        return (
            f"{place} alignment = {alignment} : {memref}, {mlir_type(self.stored_dtype(buffer.dtype), width)}"
        )

    def hidden_from_widening(self, buffer: Buffer, address: Index, offsets: list[Value]) -> list[Value]:
        if not _may_be_widened_past_end(buffer, address):
            return offsets
        # ptxas removes the copy.
        return [self.ptx("mov.b32 $0, $1", [offset], ["i32"], pure=True)[0] for offset in offsets]

    def load_global(self, buffer: Buffer, offset: Value, width: int | None) -> Value:
        text = f"{'vector' if width else 'memref'}.load {self._global(buffer, offset, width)}"
        return self.op(text, self.stored_dtype(buffer.dtype), width)

    def store_global(self, buffer: Buffer, offset: Value, value: Value) -> None:
        place = self._global(buffer, offset, value.width)
        self.line(f"{'vector' if value.width else 'memref'}.store {value}, {place}")

    def native(self, name: str, operands: Sequence[Value]) -> Value:
        first = operands[0]
        call = f'llvm.call_intrinsic "llvm.{_INTRINSICS.get(name, name)}"({names(operands)})'
        return self.op(f"{call} : ({types(operands)}) -> {first.type}", first.dtype, first.width)

    def exp2(self, x: Value) -> Value:
        powers = [self.ptx("ex2.approx.ftz.f32 $0, $1", [e], ["f32"], pure=True)[0] for e in self.elements(x)]
        return self.from_elements(powers)

    def barrier(self, orders_global_memory: bool = False) -> None:
        self.line("nvvm.barrier")

    def exchange(self, value: Value, distance: int) -> Value:
        name, operands = (
            self.fresh(),
            names([value, self.constant(distance, "i32"), self.constant(32, "i32")]),
        )
        self.line(f"{name}:2 = gpu.shuffle xor {operands} : {value.type}")
        return Value(f"{name}#0", value.dtype)

    def native_atomic(self, reduction: str, address: Value, value: Value) -> bool:
        if name := _ATOMICS.get((reduction, value.dtype)):
            self.ptx(f"red.global.{name} [$0], $1", [address, value])
        return name is not None

    def compare_exchange(self, address: Value, expected: Value, new: Value) -> Value:
        return self.ptx("atom.global.cas.b32 $0, [$1], $2, $3", [address, expected, new], ["i32"])[0]

    def swap(self, address: Value, new: Value) -> Value:
        return self.ptx("atom.global.exch.b32 $0, [$1], $2", [address, new], ["i32"])[0]

    def pack_halves(self, pair: Sequence[Value], dtype: str) -> Value:
        if dtype == "f16":
            both = convert(self, self.from_elements(pair), "f16")
            return self.pure(f"llvm.bitcast {both} : vector<2xf16> to i32", "i32")
        return self.ptx("cvt.rn.bf16x2.f32 $0, $2, $1", pair, ["i32"], pure=True)[0]

    def encode(self, value: Value, dtype: str) -> Value:
        if dtype != "bf16" or "sm_80" not in self.device.features or not value.width or value.width % 2:
            return super().encode(value, dtype)
        elements = self.elements(value)
        words = self.from_elements(
            [self.pack_halves(elements[n : n + 2], dtype) for n in range(0, value.width, 2)]
        )
        halves = mlir_type("u16", value.width)
        return self.pure(f"llvm.bitcast {words} : {words.type} to {halves}", "u16", value.width)

    def _shared_address(self, array: Shared, position: Index) -> Value:
        base = self.base_address(array.name, array.type, "i32")
        constant, size = position.terms.get((), 0), dtypes.SIZES[array.dtype]
        varying = operation(self, "add", base, self.index((position - constant) * size))
        return operation(self, "add", varying, self.constant(constant * size, "i32"))

    def copy_async(self, target: Shared, position: Index, source: Expr, active: Value | None) -> None:
        operands = [self._shared_address(target, position)]
        # As an offset in the instruction, it lets a thread's copies share one address.
        constant = source.address.terms.get((), 0)
        constant *= active is None and 0 < constant < _LONGEST_OFFSET
        operands.append(self.byte_address(source.buffer, self.offset(source.address - constant, active)))
        if active is None:
            offset = constant * dtypes.SIZES[source.buffer.dtype]
            self.ptx(f"cp.async.cg.shared.global [$0], [$1+{offset}], 16", operands)
        else:
            length = self.select(active, self.constant(16, "i32"), self.constant(0, "i32"))
            self.ptx("cp.async.cg.shared.global [$0], [$1], 16, $2", [*operands, length])

    def commit_copies(self) -> None:
        if self.device.async_copy:
            self.ptx("cp.async.commit_group", [])

    def await_copies(self, unfinished: int) -> None:
        if self.device.async_copy:
            self.ptx(f"cp.async.wait_group {unfinished}", [])

    def load_matrices(
        self, source: Shared, row_of: Callable[[Index], Index], transposed: bool
    ) -> list[Value]:
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4]"
        return self.ptx(text, [self._shared_address(source, row_of(self.thread % 32))], ["i32"] * 4)

    def multiply_fragments(
        self,
        instruction: GpuInstruction,
        lhs: Sequence[Sequence[Value]],
        rhs: Sequence[Sequence[Value]],
        sums: list[Value],
    ) -> list[Value]:
        if instruction.operand == "tf32":
            lhs, rhs = ([[self._to_tf32(word) for word in each] for each in side] for side in (lhs, rhs))
        # A register of B holds four words of k. A shallower instruction takes a fragment in several steps.
        taken = instruction.shape[2] // instruction.packing // 4
        results: list[Value] = []
        for a in lhs:
            for b in rhs:
                c = sums[len(results) : len(results) + 4]
                for first in range(0, len(b), taken):
                    c = self._mma(
                        instruction, a[2 * first : 2 * (first + taken)], b[first : first + taken], c
                    )
                results += c
        return results

    def _to_tf32(self, word: Value) -> Value:
        return self.ptx("cvt.rna.tf32.f32 $0, $1", [self.bits_as(word, "f32")], ["i32"], pure=True)[0]

    def _mma(
        self, instruction: GpuInstruction, a: Sequence[Value], b: Sequence[Value], c: list[Value]
    ) -> list[Value]:
        numbers = iter(range(16))
        groups = ", ".join(
            "{" + ", ".join(f"${next(numbers)}" for _ in group) + "}" for group in (c, a, b, c)
        )
        (m, n, k), kind, total = instruction.shape, instruction.operand, instruction.accumulator
        text = f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{total}.{kind}.{kind}.{total} {groups}"
        return self.ptx(text, [*a, *b, *c], [total] * 4)


def _may_be_widened_past_end(buffer: Buffer, address: Index) -> bool:
    """The LLVM of IREE 3.14 reads three neighbours as four, if it knows how they are aligned.

    fxkiln's own memory has room for that, but a caller's tensor may not.
    """
    if buffer.storage.role not in ("input", "output") or is_multiple(buffer.nbytes, 16) or buffer.numel == 1:
        return False
    lane = lane_of(address)
    start = address - lane.index if lane else address
    return (start % 2).static is not None
