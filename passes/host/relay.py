"""`__relay(commands, table, workgroups)` copies between addresses that it reads when it runs.

A CUDA graph is fixed to the addresses that it was recorded with. With this at its start and its end, one
graph serves tensors that lie elsewhere at each call. A row of `table` is a source, a target and a count
of bytes; both addresses are multiples of 16.
"""

from ..codegen.backend import Kernel
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from .launches import Library
from .recording import COMMANDS, HalWriter

_TABLE = "memref<?xi64, #hal.descriptor_type<storage_buffer>>"


def _copy(element: str, size: int, start: str, stop: str) -> str:
    return f"""
%size{size} = arith.constant {size} : i64
%own{size} = arith.muli %thread, %size{size} : i64
%first{size} = arith.addi {start}, %own{size} : i64
%step{size} = arith.muli %threads, %size{size} : i64
scf.for %at = %first{size} to {stop} step %step{size} : i64 {{
  %from = arith.addi %source, %at : i64
  %to = arith.addi %target, %at : i64
  %read = llvm.inttoptr %from : i64 to !llvm.ptr<1>
  %written = llvm.inttoptr %to : i64 to !llvm.ptr<1>
  %value = llvm.load %read : !llvm.ptr<1> -> {element}
  llvm.store %value, %written : {element}, !llvm.ptr<1>
}}"""


_SOURCE = f"""(%binding0: !stream.binding) attributes {{translation_info =
  #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline workgroup_size = [256, 1, 1]>}} {{
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%c2 = arith.constant 2 : index
%c3 = arith.constant 3 : index
%c256 = arith.constant 256 : index
%rows = stream.dispatch.workgroup.count[1] : index
%words = arith.muli %rows, %c3 : index
%table = stream.binding.subspan %binding0[%c0] : !stream.binding -> {_TABLE}{{%words}}
%row = stream.dispatch.workgroup.id[1] : index
%at0 = arith.muli %row, %c3 : index
%at1 = arith.addi %at0, %c1 : index
%at2 = arith.addi %at0, %c2 : index
%source = memref.load %table[%at0] : {_TABLE}
%target = memref.load %table[%at1] : {_TABLE}
%bytes = memref.load %table[%at2] : {_TABLE}
%workgroup = stream.dispatch.workgroup.id[0] : index
%workgroups = stream.dispatch.workgroup.count[0] : index
%lane = gpu.thread_id x
%before = arith.muli %workgroup, %c256 : index
%number = arith.addi %before, %lane : index
%count = arith.muli %workgroups, %c256 : index
%thread = arith.index_cast %number : index to i64
%threads = arith.index_cast %count : index to i64
%zero = arith.constant 0 : i64
%mask = arith.constant -16 : i64
%whole = arith.andi %bytes, %mask : i64{_copy("vector<4xi32>", 16, "%zero", "%whole")}\
{_copy("i8", 1, "%whole", "%bytes")}
return
}}"""


def relay_function(library: Library) -> str:
    _, symbol = library.add(Kernel("relay", _SOURCE, (Buffer((), "i64"),), frozenset(), (), ()))
    w, table = HalWriter(library), "<%table : !hal.buffer_view>"
    rows = w.op(f"hal.buffer_view.dim{table}[0] : index", "index")
    buffer = f"{w.named(f'hal.buffer_view.buffer{table} : !hal.buffer')} : !hal.buffer"
    length = w.named(f"hal.buffer.length<{buffer}> : index")
    grid = [Value(w.named("arith.index_cast %workgroups : i32 to index"), "index"), rows, w.constant(1)]
    w.dispatch(symbol, grid, [], [f"({buffer})[{w.constant(0)}, {length}]"])
    parameters = f"{COMMANDS}, %table: !hal.buffer_view, %workgroups: i32"
    return f"util.func public @__relay({parameters}) {{\n{w.text}\nutil.return\n}}"
