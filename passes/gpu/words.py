"""Instructions on 32-bit words that hold several narrow elements."""

from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.index import Index
from .cuda import CudaEmitter
from .emitter import GpuEmitter
from .lanes import WIDTH
from .vulkan import VulkanEmitter


def load_words(g: GpuEmitter, buffer: Buffer, address: Index, active: Value | None = None) -> Value:
    """The 16 bytes from an element on, whose address is a multiple of that. Zeros if not `active`."""
    if active is not None:
        zeros = g.constant(0, "i32", WIDTH)
        return g.branch(active, lambda: [load_words(g, buffer, address)], lambda: [zeros])[0]
    offset, words = g.index(address), f"vector<{WIDTH}xi32>"
    if isinstance(g, VulkanEmitter):
        pointer, _ = g.pointer(g.byte_address(buffer, offset), words)
        return g.op(f'spirv.Load "PhysicalStorageBuffer" {pointer} ["Aligned", 16] : {words}', "i32", WIDTH)
    loaded = g.load_global(buffer, offset, 16 // dtypes.SIZES[buffer.dtype])
    return g.op(f"llvm.bitcast {loaded} : {loaded.type} to {words}", "i32", WIDTH)


def dot_bytes(g: GpuEmitter, a: Value, b: Value, total: Value) -> Value:
    """Adds the dot product of two words of signed bytes. Every device of Vulkan 1.3 has the instruction."""
    if isinstance(g, CudaEmitter):
        return g.ptx("dp4a.s32.s32 $0, $1, $2, $3", [a, b, total], ["i32"], pure=True)[0]
    return g.combine(
        "add", g.op(f"spirv.SDot {a}, {b}, <PackedVectorFormat4x8Bit> : i32 -> i32", "i32"), total
    )
