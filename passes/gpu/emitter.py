"""One GPU kernel being written: its threads, and how they reach global memory."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..codegen import division
from ..codegen.arithmetic import convert, operation
from ..codegen.backend import Kernel
from ..codegen.limits import require_within
from ..codegen.writer import Value, element_type
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.expr import TRUE, Expr, apply, nonneg
from ..loops.index import ONE, ZERO, Index, IndexLike, Var, as_index, ceil_div, maximum, minimum
from .device import Device, Refusal
from .instructions import GpuInstruction
from .lanes import Lane, aligned_start, lane_of, without_lanes
from .shared import Shared, SharingEmitter

# Vulkan allows 65,535 workgroups along an axis, and CUDA as many along its second.
_GRID_WIDTH = 2**15
_NATIVE = frozenset({"sqrt", "floor", "ceil", "trunc", "round", "fma", "abs"})


class GpuEmitter(SharingEmitter, ABC):
    binding_space = ", #hal.descriptor_type<storage_buffer>"
    attributes: tuple[str, ...] = ()  # Of the kernel's function.
    has_else = True  # Whether a branch may have work on both sides.

    def __init__(self, device: Device, skip_if_set: Buffer | None, is_group: bool = False) -> None:
        super().__init__(device)
        self.native_halves = ("f16",) if "f16" in device.floats else ()
        self.threads = 1
        self.thread = ZERO
        self.scratch: dict[object, Shared] = {}
        self._skip_if_set = skip_if_set
        self.is_group = is_group
        self._count_so_far = ZERO
        self._active: Value | None = None  # Whether a load that is emitted now may touch its address.

    @contextmanager
    def workgroups(self, count: Index, threads: int) -> Iterator[Index]:
        """The body of one node, on the next `count` workgroups. Yields the number of one among those."""
        assert self._count_so_far == 0 or threads == self.threads
        first, self._count_so_far = self._count_so_far, self._count_so_far + count
        self.require_narrow(self._count_so_far)
        self.threads = threads
        self.thread = self._named(self.thread_number(), threads)
        is_exact = not self.is_group and 0 < (count.static or 0) <= _GRID_WIDTH
        x = self._builtin("stream.dispatch.workgroup.id[0] : index", count if is_exact else _GRID_WIDTH)
        y = ZERO if is_exact else self._builtin("stream.dispatch.workgroup.id[1] : index", _GRID_WIDTH)
        number = y * _GRID_WIDTH + x - first
        runs = nonneg(number) & nonneg(count - 1 - number)
        if self._skip_if_set is not None:
            runs &= self.wrap(self.read(self._skip_if_set, ZERO)).equals(0)
        with self.where(runs):
            yield self.let("workgroup", number, count)

    def thread_number(self) -> Value:
        return convert(self, self.early("gpu.thread_id x", "index"), "i32")

    def _builtin(self, text: str, extent: IndexLike) -> Index:
        return self._named(convert(self, self.early(text, "index"), "i32"), extent)

    def _named(self, number: Value, extent: IndexLike) -> Index:
        variable = self.variable("id", extent)
        self.known[variable] = number
        return variable.index

    @property
    def launch_options(self) -> str:
        return ""

    def kernel(self, kind: str) -> Kernel:
        require_within(self.threads, self.device.most_threads, "threads in a workgroup")
        require_within(self.shared_bytes, self.device.shared_bytes, "bytes of shared memory")
        self.pass_bounds()
        count = self._count_so_far
        # CUDA takes an empty grid as an error.
        grid = [maximum(size, 1) for size in (minimum(count, _GRID_WIDTH), ceil_div(count, _GRID_WIDTH), ONE)]
        as_written = f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{self.threads}, 1, 1]"
        info = f"translation_info = #iree_codegen.translation_info<{as_written}{self.launch_options}>"
        return self.finish(kind, grid, ", ".join((info, *self.attributes)))

    @contextmanager
    def where(self, test: Expr) -> Iterator[None]:
        with self.scope() if test is TRUE else self.when(self.value(test)):
            yield

    def each(self, extent: IndexLike, body: Callable[[Index], None]) -> None:
        variable = self.variable("step", extent)

        def step(_: list[Value]) -> list[Value]:
            body(variable.index)
            return []

        self.fold(variable, [], step)

    def lane(self, width: int) -> Index:
        if width == 1:
            return ZERO
        numbers = self.early(
            f"arith.constant dense<{list(range(width))}> : vector<{width}xi32>", "i32", width
        )
        self.known.maps[-1][Lane(width)] = numbers
        return Lane(width).index

    def clamped(self, position: Index, extent: Index) -> tuple[Index, Expr]:
        """A position that is safe to read at, and whether it is the one asked for."""
        inside = nonneg(extent - 1 - position)
        if inside is TRUE:
            return position, inside
        variable = Var(f"clamped{self.fresh()}", extent)
        self.known[variable] = operation(self, "min", self.index(position), self.index(extent - 1))
        return variable.index, inside

    def _compute(self, expr: Expr) -> Value:
        if expr.dtype == "f64" and "f64" not in self.device.floats:
            raise Refusal("the target has no f64")
        match expr.op:
            case "index":
                return convert(self, self.index(expr.indices[0], self.dtype_for(expr.indices[0])), "i64")
            case "nonneg":
                position = self.index(expr.indices[0], self.dtype_for(expr.indices[0]))
                return operation(self, "le", self.constant(0, position.dtype), position)
            case "exp_nonpositive" if expr.dtype == "f32":
                return self.exp2(self.value(expr.args[0] * math.log2(math.e)))
            case "sigmoid" if expr.dtype == "f32":
                return self.value(1 / (1 + apply("exp_nonpositive", -expr.args[0])))
            case "fmod":
                return division.remainder(self, expr.args[0], expr.args[1], self._largest_lane)
            case name if name in _NATIVE and dtypes.is_float(expr.dtype):
                # IREE 3.14 would expand the math dialect's operations into long sequences.
                return self.native(name, self.alike(*map(self.value, expr.args)))
        return super()._compute(expr)

    def _largest_lane(self, value: Value) -> Value:
        return functools.reduce(lambda a, b: self.combine("max", a, b), self.elements(value))

    def _guarded(self, test: Expr, yes: Expr, no: Expr) -> Value:
        test = without_lanes(test)
        taken, outer = self.value(test), self._active
        if self.has_else and taken.width is None and yes.loads and no.loads:
            return self.branch(taken, lambda: [self.value(yes)], lambda: [self.value(no)])[0]
        # Without a branch, a thread has all of its loads in flight at once.
        sides = []
        for side, mask in ((yes, test), (no, ~test)):
            if side.loads:
                self._active = self.value(mask if outer is None else self.wrap(outer) & mask)
            with self.scope():
                sides.append(self.value(side))
        self._active = outer
        return self.select(taken, *sides)

    def memref(self, buffer: Buffer) -> tuple[str, str]:
        buffer = buffer.storage
        if buffer not in self._memrefs:
            self.require_narrow(buffer.numel)
            element = element_type(self.stored_dtype(buffer.dtype))
            memref = f"memref<{buffer.numel.static or 2**31 - 1}x{element}{self.binding_space}>"
            binding = f"%binding{len(self._bound)}[{self.constant(0)}]"
            name = self.early(f"stream.binding.subspan {binding} : !stream.binding -> {memref}", "index").name
            self._bound.append(buffer)
            self._memrefs[buffer] = name, memref
        return self._memrefs[buffer]

    def base_address(self, name: str, memref: str, dtype: str = "i64") -> Value:
        pointer = self.early(f"memref.extract_aligned_pointer_as_index {name} : {memref} -> index", "index")
        return self.early(f"arith.index_castui {pointer} : index to {dtype}", dtype)

    def byte_address(self, buffer: Buffer, offset: Value) -> Value:
        size = self.constant(dtypes.SIZES[buffer.dtype], "i64")
        distance = operation(self, "mul", convert(self, offset, "i64"), size)
        return operation(self, "add", self.base_address(*self.memref(buffer)), distance)

    def offset(self, address: Index, active: Value | None) -> Value:
        """Element zero stands in for an address that must not be touched."""
        offset = self.index(address)
        return offset if active is None else self.select(active, offset, self.constant(0, "i32"))

    def _pieces(self, address: Index, active: Value | None) -> tuple[list[Value], int | None]:
        """The offsets of the accesses that cover every lane, and the width of each."""
        if active is not None and active.width is not None and lane_of(address) is None:
            lanes = self.elements(active)
            active = lanes[0]
            for other in lanes[1:]:
                active = operation(self, "or", active, other)
        lane = lane_of(address)
        start = aligned_start(address, lane) if lane and (active is None or active.width is None) else None
        # A lookup by a product's result names no lane, and yet differs between them.
        if lane and start is not None and (first := self.offset(start, active)).width is None:
            return [first], lane.width
        return self.elements(self.offset(address, active)), None

    def read(self, buffer: Buffer, address: Index) -> Value:
        offsets, width = self._pieces(address, self._active)
        offsets = self.hidden_from_widening(buffer, address, offsets)

        def load() -> list[Value]:
            return [self.load_global(buffer, offset, width) for offset in offsets]

        # Element zero stands in for a guarded or clamped address, and an empty buffer has none.
        has_first = nonneg(buffer.numel - 1) if self._active or address.lookups else TRUE
        if has_first is TRUE:
            return self.from_elements(load())
        zeros = [self.constant(0, self.stored_dtype(buffer.dtype), width)] * len(offsets)
        return self.from_elements(self.branch(self.value(has_first), load, lambda: zeros))

    def hidden_from_widening(self, buffer: Buffer, address: Index, offsets: list[Value]) -> list[Value]:
        """The same offsets, in a form that keeps the target's compiler from reading beyond the buffer."""
        return offsets

    def write(self, buffer: Buffer, address: Index, stored: Value) -> None:
        offsets, width = self._pieces(address, None)
        if width is not None:
            self.store_global(buffer, offsets[0], self.broadcast(stored, width))
            return
        values = self.elements(stored)
        for position, offset in enumerate(offsets):
            self.store_global(buffer, offset, values[position % len(values)])

    def set_if_zero(self, word: Buffer, value: Value) -> None:
        """Atomic, since other workgroups may be doing the same."""
        self._written.add(word.storage)
        self.compare_exchange(self.byte_address(word, self.index(ZERO)), self.constant(0, "i32"), value)

    def combine_atomically(self, reduction: str, buffer: Buffer, address: Index, value: Value) -> None:
        """For any 32-bit type, and what the target has an instruction for."""
        self._written.add(buffer.storage)
        place = self.byte_address(buffer, self.index(address))
        if self.native_atomic(reduction, place, value):
            return

        def attempt(seen: Value) -> tuple[Value, Value]:
            updated = self.combine(reduction, self.bits_as(seen, value.dtype), value)
            found = self.compare_exchange(place, seen, self.bits_as(updated, "i32"))
            return operation(self, "ne", found, seen), found

        # The first guess only has to be cheap: a wrong one returns the true value.
        self.repeat_while(self.constant(0, "i32"), attempt)

    def swap_atomically(self, buffer: Buffer, address: Index, value: Value) -> Value:
        """Returns the i32 that was there."""
        self._written.add(buffer.storage)
        return self.swap(self.byte_address(buffer, self.index(address)), value)

    @abstractmethod
    def load_global(self, buffer: Buffer, offset: Value, width: int | None) -> Value:
        """`offset` is a multiple of `width`."""

    @abstractmethod
    def store_global(self, buffer: Buffer, offset: Value, value: Value) -> None: ...

    @abstractmethod
    def native(self, name: str, operands: Sequence[Value]) -> Value: ...

    @abstractmethod
    def exp2(self, x: Value) -> Value:
        """The hardware's approximation, which gives zero in place of a subnormal."""

    @abstractmethod
    def barrier(self, orders_global_memory: bool = False) -> None:
        """Not gpu.barrier, which IREE 3.14 removes where it cannot see the accesses that it orders."""

    @abstractmethod
    def exchange(self, value: Value, distance: int) -> Value:
        """The 32-bit value of the thread whose number is this one's xor `distance`, within a subgroup."""

    @abstractmethod
    def native_atomic(self, reduction: str, address: Value, value: Value) -> bool:
        """Whether there is one instruction for it, which has then been emitted."""

    @abstractmethod
    def compare_exchange(self, address: Value, expected: Value, new: Value) -> Value: ...

    @abstractmethod
    def swap(self, address: Value, new: Value) -> Value: ...

    def pack_halves(self, pair: Sequence[Value], dtype: str) -> Value:
        """Two f32 values rounded into one word, the first in its low half."""
        raise NotImplementedError

    def copy_async(self, target: Shared, position: Index, source: Expr, active: Value | None) -> None:
        """Starts to copy the 16 bytes at a load's address, or zeros if not `active`."""
        raise NotImplementedError

    def commit_copies(self) -> None:
        """Closes a group of asynchronous copies."""

    def await_copies(self, unfinished: int) -> None:
        """Waits for all of this thread's groups but the last `unfinished`."""

    def load_matrices(
        self, source: Shared, row_of: Callable[[Index], Index], transposed: bool
    ) -> list[Value]:
        """PTX's ldmatrix.x4. `row_of` gives the position of the row that a lane of the warp names."""
        raise NotImplementedError

    def multiply_fragments(
        self,
        instruction: GpuInstruction,
        lhs: Sequence[Sequence[Value]],
        rhs: Sequence[Sequence[Value]],
        sums: list[Value],
    ) -> list[Value]:
        """PTX's mma.sync for each pair of fragments: `sums` has four values a pair, by lhs and then rhs."""
        raise NotImplementedError


def power_of_two(size: IndexLike) -> int:
    """The least that is no smaller than the size's example."""
    return 1 << max(as_index(size).example - 1, 0).bit_length()
