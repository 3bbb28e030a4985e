"""The instructions of SPV_KHR_cooperative_matrix."""

from dataclasses import replace
from typing import Literal

from ...codegen.arithmetic import convert, operation
from ...codegen.backend import Kernel
from ...codegen.writer import Value, element_type
from ...loops import dtypes
from ...loops.index import Index
from ..instructions import CooperativeInstruction
from ..shared import Shared
from ..vulkan import VulkanEmitter

Use = Literal["A", "B", "Acc"]


def _component(dtype: str) -> str:
    """Lavapipe 26.2 converts a matrix by the sign of its type, whatever the instruction says."""
    return dtype if dtypes.is_float(dtype) else f"s{dtype}"


def matrix_type(instruction: CooperativeInstruction, use: Use, dtype: str = "") -> str:
    m, n, k = instruction.shape
    rows, columns = {"A": (m, k), "B": (k, n), "Acc": (m, n)}[use]
    dtype = dtype or (instruction.accumulator if use == "Acc" else instruction.operand)
    return f"!spirv.coopmatrix<{rows}x{columns}x{_component(dtype)}, Subgroup, Matrix{use}>"


class CooperativeEmitter(VulkanEmitter):
    """A matrix is a value whose dtype is its type in SPIR-V."""

    _features: frozenset[str] = frozenset()

    @property
    def _subgroup(self) -> int:
        (size,) = {i.subgroup for i in self.device.instructions if isinstance(i, CooperativeInstruction)}
        return size

    @property
    def launch_options(self) -> str:
        return f" subgroup_size = {self._subgroup}"

    def thread_number(self) -> Value:
        """Vulkan does not promise that a subgroup is made of neighbouring threads, so number them by it."""
        subgroup, lane = (
            convert(self, self.early(text, "index"), "i32")
            for text in ("gpu.subgroup_id : index", "gpu.lane_id")
        )
        first = operation(self, "mul", subgroup, self.constant(self._subgroup, "i32"))
        return operation(self, "add", first, lane)

    def kernel(self, kind: str) -> Kernel:
        return replace(super().kernel(kind), features=tuple(sorted(self._features)))

    def subgroup_barrier(self) -> None:
        self.line("spirv.ControlBarrier <Subgroup>, <Subgroup>, <AcquireRelease|WorkgroupMemory>")

    def zero_matrix(self, instruction: CooperativeInstruction, dtype: str = "") -> Value:
        dtype = dtype or instruction.accumulator
        kind, component = matrix_type(instruction, "Acc", dtype), _component(dtype)
        zero = self.early(f"spirv.Constant {0.0 if dtypes.is_float(dtype) else 0} : {component}", dtype)
        return self.pure(f"spirv.CompositeConstruct {zero} : ({component}) -> {kind}", kind)

    def _word_pointer(self, memory: Shared, position: Index) -> tuple[Value, str]:
        word = element_type(memory.dtype)
        whole = f"!spirv.ptr<!spirv.struct<(!spirv.array<{memory.length} x {word}>)>, Workgroup>"
        array = self.early(
            f"builtin.unrealized_conversion_cast {memory.name} : {memory.type} to {whole}", whole
        )
        member = self.early("spirv.Constant 0 : i32", "i32")
        kind, path = f"!spirv.ptr<{word}, Workgroup>", f"{member}, {self.index(position)}"
        return self.op(f"spirv.AccessChain {array}[{path}] : {whole}, i32, i32 -> {kind}", kind), kind

    def load_matrix(
        self, kind: str, memory: Shared, position: Index, pitch: int, row_major: bool = True
    ) -> Value:
        """`position` and `pitch` count the array's words, whatever the matrix is made of."""
        pointer, pointer_type = self._word_pointer(memory, position)
        operands = f"{pointer}, {self.constant(pitch, 'i32')}, <{'Row' if row_major else 'Column'}Major>"
        return self.op(f"spirv.KHR.CooperativeMatrixLoad {operands} : {pointer_type}, i32 -> {kind}", kind)

    def store_matrix(self, matrix: Value, memory: Shared, position: Index, pitch: int) -> None:
        pointer, pointer_type = self._word_pointer(memory, position)
        operands = f"{pointer}, {matrix}, {self.constant(pitch, 'i32')}, <RowMajor>"
        self.line(f"spirv.KHR.CooperativeMatrixStore {operands} : {pointer_type}, {matrix.type}, i32")

    def combine_matrices(self, op: Literal["add", "mul"], a: Value, b: Value) -> Value:
        """Of floats, element by element."""
        return self.op(f"spirv.F{op.capitalize()} {a}, {b} : {a.type}", a.dtype)

    def multiply_matrices(self, instruction: CooperativeInstruction, a: Value, b: Value, c: Value) -> Value:
        self._features |= {instruction.feature}
        signs = "" if dtypes.is_float(instruction.operand) else ", <ASigned|BSigned|CSigned|ResultSigned>"
        text = f"spirv.KHR.CooperativeMatrixMulAdd {a}, {b}, {c}{signs} : {a.type}, {b.type} -> {c.type}"
        return self.op(text, c.dtype)
