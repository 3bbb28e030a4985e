"""Makes the calls of one module: each is one submission and one wait, and a graph if it recurs.

It uses the functions that `passes/host/recording.py` and `relay.py` describe.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..._base import dtypes
from ..native import rt
from ..session import Session
from ..tensors import as_bytes
from .device import CudaDevice
from .graphs import Graphs
from .layout import ROW_BYTES, STATUS_BYTES, Layout, Slot
from .memory import Memory, capacity_for

_BYTES_PER_RELAY_WORKGROUP = 16 << 10
_MOST_RELAY_WORKGROUPS = 256


class Launcher:
    """Use it under the session's lock and the device's context."""

    def __init__(self, session: Session, device: CudaDevice) -> None:
        self._session = session
        self._device = device
        dispatches = session.program.manifest.report.dispatches
        self._launches = Counter(dispatch.function for dispatch in dispatches if not dispatch.at_load)
        self._graphs = Graphs()
        self._block = Memory(0, 0)
        self._staging: Any = None
        self._staged = np.empty(0, np.uint8)

    def __del__(self) -> None:
        self._device.dispose(vars(self))

    def can_record(self, name: str) -> bool:
        """Not if the call waits for the device on the way, or if the module is from fxkiln 0.1.0."""
        return self._session.has_function(f"{name}.record")

    def lay_out(self, name: str, slots: Sequence[Slot]) -> Layout:
        is_guarded = self._session.has_function("__raise")
        return Layout(slots, self._launches[name], has_block=self.can_record(name), is_guarded=is_guarded)

    def call(self, name: str, sizes: Hashable, layout: Layout, values: list[Any], is_static: bool) -> Any:
        """`values` holds what `CudaOperand` gives for each argument, then a place for each result.

        Results are left there as arrays or `Memory`, and mutated arrays are written. A function that cannot
        record has no slots for its results: it allocates them, and the list of their views is returned.
        """
        device, hosted = self._device, values.copy()
        device.pool.expect(layout.pooled_bytes)
        for slot in layout.pooled:
            if slot.goes_in:
                values[slot.position] = device.upload(as_bytes(values[slot.position]), slot.shape, slot.dtype)
            else:
                values[slot.position] = device.pool.take(slot.length)
        returned = None
        if self.can_record(name):
            self._replay(name, sizes, layout, values, is_static)
        else:
            returned = self._invoke(name, *self._views(layout, values, layout.slots))

        for slot in layout.staged_out:
            self._deliver(slot, self._staged_array(slot), values, hosted, is_own=False)
        for slot in layout.pooled:
            if slot.on_host and slot.comes_out:
                dtype = dtypes.NUMPY[slot.dtype]
                array = device.read(values[slot.position], slot.length // dtype.itemsize, dtype)
                self._deliver(slot, array.reshape(slot.shape), values, hosted, is_own=True)
        return returned

    @staticmethod
    def _deliver(slot: Slot, array: np.ndarray, values: list[Any], hosted: list[Any], is_own: bool) -> None:
        if slot.goes_in:
            np.copyto(hosted[slot.position], array)
        else:
            values[slot.position] = array if is_own else array.copy()

    def _replay(self, name: str, sizes: Hashable, layout: Layout, values: list[Any], is_static: bool) -> None:
        self._make_room(layout)
        for slot in layout.staged_in:
            np.copyto(self._staged_array(slot), values[slot.position])
        self._write_tables(layout, values)
        if layout.is_guarded:
            status = np.ndarray((), np.int32, self._staged, layout.status)
            status.fill(0)

        self._device.execute(self._commands(name, sizes, layout, values, is_static))
        if layout.is_guarded and status:
            self._invoke("__raise", int(status))

    def _commands(
        self, name: str, sizes: Hashable, layout: Layout, values: list[Any], is_static: bool
    ) -> Any:
        key = (name, sizes, *[values[slot.position].address for slot in layout.addressed])
        if (commands := self._graphs.find(key)) is None:
            as_graph = self._graphs.deserves_one(key, is_static)
            commands = self._record(name, layout, values, as_graph)
            if as_graph:
                self._graphs.keep(key, commands)
        return commands

    def _make_room(self, layout: Layout) -> None:
        """Graphs end with the memory that they were recorded for."""
        if self._block.length < layout.size or not self._block.address:
            self._graphs.clear()
            self._block = self._device.pool.take(capacity_for(layout.size + layout.size // 4))
        if self._staged.size < layout.mirrored:
            self._graphs.clear()
            length = capacity_for(layout.mirrored + layout.mirrored // 4)
            self._staging, self._staged = self._device.allocate_staging(length)

    def _staged_array(self, slot: Slot) -> np.ndarray:
        dtype = dtypes.NUMPY[slot.dtype]
        return (
            np.ndarray(slot.shape, dtype, self._staged, slot.offset)
            if slot.length
            else np.empty(slot.shape, dtype)
        )

    def _write_tables(self, layout: Layout, values: Sequence[Any]) -> None:
        block = self._block.address
        words: list[int] = []
        for slot in layout.relayed_in:
            words += (values[slot.position].address, block + slot.offset, slot.length)
        for slot in layout.relayed_out:
            words += (block + slot.offset, values[slot.position].address, slot.length)
        if words:
            np.ndarray(len(words), np.uint64, self._staged, layout.tables)[:] = words

    def _record(self, name: str, layout: Layout, values: Sequence[Any], as_graph: bool) -> Any:
        device, start = self._device, self._block.address
        commands = self._invoke("__begin", int(as_graph)).get_as_object(0, rt.HalCommandBuffer)
        block = device.buffer_at(start, self._block.length)
        if layout.copied_in:
            commands.copy(self._staging, block, 0, 0, layout.copied_in)
            self._invoke("__barrier", commands)
        self._relay(commands, layout.relayed_in, layout.tables)
        status = device.view_at(start + layout.status, STATUS_BYTES, (1,), "i32")
        views = self._views(layout, values, layout.slots)
        if self._invoke(f"{name}.record", commands, status, *views).get_variant(0):
            self._graphs.clear()  # They hold on to the workspace that has just been replaced.
        self._relay(commands, layout.relayed_out, layout.tables + ROW_BYTES * len(layout.relayed_in))
        if length := layout.mirrored - layout.status:
            commands.copy(block, self._staging, layout.status, layout.status, length)
        commands.end()
        return commands

    def _relay(self, commands: Any, slots: Sequence[Slot], table_offset: int) -> None:
        if slots:
            rows, address = len(slots), self._block.address + table_offset
            table = self._device.view_at(address, ROW_BYTES * rows, (rows, 3), "i64")
            workgroups = max(slot.length for slot in slots) // _BYTES_PER_RELAY_WORKGROUP + 1
            self._invoke("__relay", commands, table, min(workgroups, _MOST_RELAY_WORKGROUPS))

    def _views(self, layout: Layout, values: Sequence[Any], slots: Sequence[Slot]) -> list[Any]:
        """As the module takes them, without the constants."""
        views = list(values)
        for slot in slots:
            in_block = slot in layout.in_block
            address = self._block.address + slot.offset if in_block else values[slot.position].address
            views[slot.position] = self._device.view_at(address, slot.length, slot.shape, slot.dtype)
        return [view for view in views if view is not None]

    def _invoke(self, name: str, *operands: Any) -> Any:
        arguments = rt.VmVariantList(len(operands))
        for operand in operands:
            (arguments.push_int if type(operand) is int else arguments.push_ref)(operand)
        return self._session.invoke(name, arguments, 1)
