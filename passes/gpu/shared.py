"""Memory that the threads of a workgroup share."""

from ..codegen.arithmetic import convert, operation
from ..codegen.limits import LIMITS
from ..codegen.writer import Value, element_type, mlir_type
from ..loops import dtypes
from ..loops.index import Index
from .device import Device
from .positions import PositionEmitter


class SharingEmitter(PositionEmitter):
    """The part of a GPU kernel's emitter that its shared arrays are written with."""

    def __init__(self, device: Device) -> None:
        super().__init__(LIMITS[device.api])
        self.device = device
        self.shared_bytes = 0

    def bits_as(self, value: Value, dtype: str) -> Value:
        wanted = Value(value.name, dtype, value.width)
        if wanted.type == value.type:
            return wanted
        return self.pure(f"arith.bitcast {value} : {value.type} to {wanted.type}", dtype, value.width)


class Shared:
    """An array. Values of another type of the same size are stored as their bits."""

    def __init__(self, g: SharingEmitter, length: int, dtype: str) -> None:
        self._g = g
        self.length = length
        self.dtype = dtype
        self.name = g.fresh()
        self.type = f"memref<{length}x{element_type(dtype)}, #gpu.address_space<workgroup>>"
        g.shared_bytes += length * dtypes.SIZES[dtype]
        g.prologue.append(f"{self.name} = memref.alloc() alignment = 16 : {self.type}")

    def _place(self, position: Index, step: int = 0) -> str:
        # The constant is added after widening, so that it becomes the instruction's own offset.
        g, constant = self._g, position.terms.get((), 0)
        if (key := ("shared", base := position - constant)) not in g.known:
            g.known[key] = convert(g, g.index(base), "index")
        start, offset = g.known[key], constant + step
        return f"{self.name}[{operation(g, 'add', start, g.constant(offset)) if offset else start}]"

    def _vector_suffix(self, width: int) -> str | None:
        """SPIR-V cannot reach an array of scalars by vectors; its drivers merge the accesses."""
        if width == 1 or self._g.device.api != "cuda":
            return None
        alignment = min(16, width * dtypes.SIZES[self.dtype])
        return f"alignment = {alignment} : {self.type}, {mlir_type(self.dtype, width)}"

    def load(self, position: Index, width: int = 1, dtype: str | None = None) -> Value:
        """`position` is a multiple of `width`."""
        g = self._g
        if suffix := self._vector_suffix(width):
            value = g.op(f"vector.load {self._place(position)} {suffix}", self.dtype, width)
        else:
            places = [self._place(position, step) for step in range(width)]
            value = g.from_elements(
                [g.op(f"memref.load {place} : {self.type}", self.dtype) for place in places]
            )
        return g.bits_as(value, dtype or self.dtype)

    def store(self, position: Index, value: Value) -> None:
        g = self._g
        value = g.bits_as(value, self.dtype)
        if suffix := self._vector_suffix(value.width or 1):
            g.line(f"vector.store {value}, {self._place(position)} {suffix}")
            return
        for step, element in enumerate(g.elements(value)):
            g.line(f"memref.store {element}, {self._place(position, step)} : {self.type}")
