"""A program loaded on a device, with its weights and state."""

import atexit
import functools
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import dtypes
from .._base.errors import CallError, DeviceError, Error, LoadError, UsageError
from .._base.progress import announce
from .archive import DATA_ALIGNMENT, Stored, WeightFile
from .device import IREE_ERRORS, Device, mapped
from .discovery import iree_message
from .interrupts import StopWord
from .lifetime import keep_forever
from .native import rt
from .opening import check_not_forked, open_device
from .packed import Blocks, PackedFile
from .pages import make_huge
from .program import CompiledProgram
from .tensors import as_bytes
from .vulkan import matrices
from .weights import missing_from, require

# Smaller weights are copied: that costs little, and frees the module from its file.
_MAPPED_FROM_BYTES = 16 << 20

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


@functools.cache
def _instance() -> Any:
    instance = rt.VmInstance()
    keep_forever(instance)
    return instance


def failure(error: Exception, refusal: type[Error], doing: str) -> Error:
    """A module's own guards fail with a message for the user; any other failure is the device's."""
    if guard := re.search(r"fxkiln: (.*?);;", str(error), re.DOTALL):
        return refusal(guard[1])
    return DeviceError(f"{doing}: {iree_message(error)}")


def _random_source(seed: int | None) -> "np.random.Generator":  # Quoted, as importing it takes 10 ms.
    if seed is None and (torch := sys.modules.get("torch")):
        # So that torch.manual_seed makes a module repeatable, as it does a model.
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    if seed is not None and (not isinstance(seed, int) or seed < 0):
        raise UsageError(f"seed must be a whole number from 0, got {seed!r}")
    return np.random.default_rng(seed)


class Session:
    """Hold `lock` around every use: the workspace and the state are shared by all entry points."""

    def __init__(
        self,
        program: CompiledProgram,
        device: Device,
        weights: Mapping[str, Stored],
        seed: int | None,
        source: "PackedFile | _Constants | None" = None,
    ) -> None:
        """Without a `source` of its constants, it makes its own from the weights."""
        self.program = program.suited_to(matrices.features(device.info.facts))
        self.device = device
        self.weights = weights
        self.lock = threading.RLock()
        self.callers: set[int] = set()  # The threads that are in a call, or waiting to make one.
        self._constants = source if isinstance(source, _Constants) else None
        self.state_types = {
            name: weight.type for name, weight in sorted(program.manifest.weights.items()) if weight.mutated
        }
        self._functions: dict[str, Any] = {}
        self._stop: StopWord | None = None
        self._forked = False
        self._forked_during_call = False
        declared = program.manifest.weights
        self.missing = missing_from(declared, weights)
        if self.missing:
            return
        self._load(source if isinstance(source, PackedFile) else None)
        _sessions.add(self)
        if seeds := [name for name, weight in declared.items() if weight.role == "seed"]:
            bits = _random_source(seed)
            lengths = {name: dtypes.byte_count(declared[name].type) for name in seeds}
            self.write_state(
                {name: bits.integers(256, size=n, dtype=np.uint8) for name, n in lengths.items()}
            )

    def __del__(self) -> None:
        self.device.dispose(vars(self))

    def _load(self, packed: PackedFile | None = None) -> None:
        announce("load", self.device.info.name)
        self.device.release_idle_memory()
        instance = _instance()
        parameters = _Parameters(self.program, self.device, self.weights, only_state=bool(self._constants))
        try:
            module = rt.VmModule.copy_buffer(instance, self.program.code)
            providers = rt.create_io_parameters_module(instance, parameters.index.create_provider("model"))
            with self.device.current():
                hal = rt.create_hal_module(instance, self.device.hal)
                context = rt.VmContext(instance, [providers, hal, module])
            self._take_constants(module, context, parameters, packed)
        except IREE_ERRORS as error:
            raise failure(error, LoadError, f"cannot load the module on {self.device.info.name}") from error
        parameters.release_pages()
        # A tuple is destroyed from its end, so the context goes before the memory that it reads.
        self._native = ((self._constants, parameters), module, context)
        self._mapped_files = self._constants.files if self._constants else parameters.mapped_files
        self._functions = {name: module.lookup_function(name) for name in module.function_names}
        self._state: dict[str, Any] = {}
        if self.has_function("__watch"):
            self._stop, arguments = StopWord(), rt.VmVariantList(1)
            arguments.push_ref(self._stop.view)
            self.invoke("__watch", arguments, 0)
        if self.state_types:
            views = self.invoke("__state", rt.VmVariantList(0), len(self.state_types))
            for position, name in enumerate(self.state_types):
                self._state[name] = views.get_as_object(position, rt.HalBufferView)

    def _take_constants(
        self, module: Any, context: Any, parameters: "_Parameters", packed: PackedFile | None
    ) -> None:
        """By the functions of `passes/host/constants.py`. An older module has made its own by now."""

        def call(name: str, views: Sequence[Any]) -> list[Any]:
            arguments, results = rt.VmVariantList(len(views)), rt.VmVariantList(1)
            for view in views:
                arguments.push_ref(view)
            self.device.invoke(context, module.lookup_function(name), arguments, results)
            return [results.get_as_object(n, rt.HalBufferView) for n in range(len(results))]

        if "__adopt" not in module.function_names:
            return packed.verify_all() if packed else None
        with self.device.current():
            if self._constants is None:
                large = call("__map", ())
                pack = functools.partial(call, "__pack", large)
                blocks = packed.blocks(self.device, pack) if packed else Blocks(pack())
                for view in blocks.views if self.device.is_host and blocks.file is None else ():
                    make_huge(mapped(view, view.byte_length))
                files = (*parameters.mapped_files, *filter(None, [blocks.file]))
                self._constants = _Constants((parameters, blocks.mapping), files, [*large, *blocks.views])
            call("__adopt", self._constants.views)

    @property
    def shares_constants(self) -> bool:
        return self._constants is not None

    def twin(self, seed: int | None = None) -> "Session":
        """Another session with the same constants, and with the state as it was at load. Needs no lock."""
        require(self.missing)
        check_not_forked(self.device.info.kind)
        device = open_device(self.device.info, self.device.threads) if self._forked else self.device
        for file in {
            stored.file
            for name, stored in self.weights.items()
            if name in self.state_types or not self._constants
        }:
            file.check_unchanged()
        return Session(self.program, device, self.weights, seed, self._constants)

    def prepare(self) -> None:
        """Raises unless the module can run. In a forked child, this moves it to a new device."""
        if self.missing:
            require(self.missing)
        for file in self._mapped_files:
            file.check_unchanged()
        if self._forked:
            check_not_forked(self.device.info.kind)
            if self._forked_during_call and self.state_types:
                raise DeviceError(
                    "the process was forked during a call, so the state is incomplete: load again"
                )
            for stored in self.weights.values():
                stored.file.check_unchanged()
            state = self.read_state()
            self.device = open_device(self.device.info, self.device.threads)
            self._load()
            self._forked = False
            self.write_state(state)

    def has_function(self, name: str) -> bool:
        return name in self._functions

    def invoke(self, name: str, arguments: Any, result_count: int) -> Any:
        results = rt.VmVariantList(result_count)
        try:
            if self._stop is None or name not in self.program.manifest.entry_points:
                self.device.invoke(self._native[2], self._functions[name], arguments, results)
            else:
                self._stop.run(
                    lambda: self.device.invoke(self._native[2], self._functions[name], arguments, results)
                )
        except IREE_ERRORS as error:
            raise failure(error, CallError, f"the call failed on {self.device.info.name}") from error
        return results

    def read_state(self) -> dict[str, np.ndarray]:
        return {name: self.read_one(name) for name in self.state_types}

    def read_one(self, name: str) -> np.ndarray:
        return np.array(self.view_one(name))

    def view_one(self, name: str) -> np.ndarray:
        """The state's own memory on the CPU, and a copy from any other device."""
        kind = self.state_types[name]
        data = self.device.read(self._state[name], dtypes.byte_count(kind), np.dtype(np.uint8))
        return data.view(dtypes.NUMPY[kind.dtype]).reshape(dtypes.static_shape(kind))

    def write_state(self, values: Mapping[str, np.ndarray]) -> None:
        for name, array in values.items():
            self.device.write(self._state[name].get_buffer(), as_bytes(array))

    def after_fork(self) -> None:
        # Destroying the parent's objects could wait for threads that the child does not have.
        keep_forever(self._native)
        self._forked_during_call |= not self.lock.acquire(blocking=False)
        self.lock = threading.RLock()
        self.callers = set()
        self._forked = True


class _Constants(NamedTuple):
    """What sessions share. A tuple is destroyed from its end, so the views go before their memory."""

    owners: tuple[Any, ...]
    files: tuple[WeightFile, ...]
    views: list[Any]


def _is_worth_mapping(stored: Stored) -> bool:
    """IREE 3.14 copies memory that is not aligned, and the mapped pages would then stay beside the copy."""
    return stored.length >= _MAPPED_FROM_BYTES and stored.offset % DATA_ALIGNMENT == 0


class _Parameters:
    """Gives IREE each weight in the way that keeps the least memory resident."""

    def __init__(
        self, program: CompiledProgram, device: Device, weights: Mapping[str, Stored], only_state: bool
    ) -> None:
        self.index = rt.ParameterIndex()
        self._mappings: dict[WeightFile, mmap.mmap] = {}
        # IREE 3.14 may drop its last reference on a worker thread, which must not free a Python buffer.
        self._handles: list[Any] = []
        streamed = set(program.manifest.streamed)
        descriptors = functools.cache(lambda file: rt.FileHandle.wrap_fd(file.descriptor))
        for name, weight in program.manifest.weights.items():
            if only_state and not weight.mutated:
                continue
            stored = weights.get(name)
            length = dtypes.byte_count(weight.type)
            is_copied = stored is None or name in streamed or weight.mutated or not _is_worth_mapping(stored)
            if stored is None or length == 0:
                self._add_memory(name, bytes(max(length, 1)), length)
            elif device.info.kind == "cuda" or (device.is_host and is_copied):
                # Given memory, CUDA would lock its pages for as long as the module lives.
                self.index.add_from_file_handle(name, descriptors(stored.file), length, stored.offset)
            else:
                # Vulkan cannot read from a descriptor.
                self._add_memory(name, self._mapping(stored.file)[stored.offset :][:length], length)
        self.mapped_files = tuple(self._mappings) if device.is_host else ()

    def _mapping(self, file: WeightFile) -> memoryview:
        if file not in self._mappings:
            self._mappings[file] = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        return memoryview(self._mappings[file])

    def _add_memory(self, name: str, memory: bytes | memoryview, length: int) -> None:
        self._handles.append(rt.FileHandle.wrap_memory(memory))
        self.index.add_from_file_handle(name, self._handles[-1], length)

    def release_pages(self) -> None:
        for mapping in self._mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)


@atexit.register
def _wait_for_calls() -> None:
    """A daemon thread that returns from IREE 3.14 while the interpreter shuts down aborts the process."""
    for session in list(_sessions):
        session.lock.acquire()


def _after_fork() -> None:
    for session in list(_sessions):
        session.after_fork()


os.register_at_fork(after_in_child=_after_fork)
