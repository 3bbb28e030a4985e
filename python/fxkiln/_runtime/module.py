"""A loaded module, and `load`."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._base import dtypes, machine
from .._base.errors import CallError, DeviceError, LoadError, UsageError
from .._base.files import PathLike
from .._base.report import Report
from .._base.signature import Signature
from . import discovery, packed, saving
from . import weights as weight_files
from .cuda.device import CudaDevice
from .device import IREE_ERRORS, Device
from .function import Function
from .opening import check_not_forked, open_device
from .overlap import Lanes
from .program import Manifest
from .session import Session
from .tensors import DeviceTensor, as_array, as_bytes
from .weights import Weights, WeightSet, checked, in_memory

_MAX_THREADS = 256
# Below about this many bytes of traffic, waking other threads takes longer than the work.
_ONE_THREAD_BYTES = 1 << 20
_FLOPS_PER_BYTE = 4


class Module:
    """A compiled graph on a device. Call it as the source is called; threads may share it."""

    def __init__(self, session: Session, *, prefer_torch: bool = False) -> None:
        self._session = session
        self._prefer_torch = prefer_torch
        self._functions = _functions_of(session, prefer_torch)
        self._lanes = Lanes(session, functools.partial(_functions_of, prefer_torch=prefer_torch))
        for function in self._functions.values():
            function.lanes = self._lanes
        self._default = self._functions.get("main" if len(self._functions) > 1 else self.entry_points[0])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._default or self["main"])(*args, **kwargs)

    def __getitem__(self, entry_point: str) -> Function:
        if entry_point not in self._functions:
            raise CallError(
                f"the module has no entry point {entry_point!r}; "
                f"call module[name](...) with one of {', '.join(self._functions)}"
            )
        return self._functions[entry_point]

    @property
    def entry_points(self) -> tuple[str, ...]:
        return tuple(self._functions)

    @property
    def signature(self) -> Signature:
        return (self._default or self["main"]).signature

    @property
    def report(self) -> Report:
        return self._session.program.manifest.report

    @property
    def device(self) -> str:
        return self._session.device.info.name

    @property
    def max_concurrent_calls(self) -> int:
        """How many calls may overlap, each with scratch memory of its own. Any more wait."""
        return self._lanes.limit

    @max_concurrent_calls.setter
    def max_concurrent_calls(self, count: int) -> None:
        if type(count) is not int or count < 1:
            raise UsageError(f"max_concurrent_calls must be a whole number from 1, got {count!r}")
        if count > 1 and self._session.state_types:
            raise UsageError("a module with state takes its calls in turn\n  try: a clone() for each thread")
        self._lanes.limit = count

    def clone(self, *, seed: int | None = None) -> "Module":
        """A module that shares these weights, and has its own copy of the state as it is now.

        Its random operations start afresh, from a `seed` that is as for `load`.
        """
        session, twin = self._session, self._session.twin(seed)
        declared = session.program.manifest.weights
        with session.lock:
            session.prepare()
            for name in (name for name in session.state_types if declared[name].role != "seed"):
                twin.write_state({name: session.view_one(name)})
        return Module(twin, prefer_torch=self._prefer_torch)

    def to_device(self, tensor: Any) -> DeviceTensor:
        """A copy of `tensor` that stays on this module's device."""
        try:
            array = as_array(tensor)
        except TypeError as error:
            raise CallError(str(error)) from error
        dtype = dtypes.name_of(array.dtype)
        if dtype not in dtypes.NUMPY:
            raise CallError(f"a module cannot take a tensor of {dtype}")
        with self._session.lock:
            self._session.prepare()
            device = self._session.device
            try:
                return DeviceTensor(
                    device, device.upload(as_bytes(array), array.shape, dtype), array.shape, dtype
                )
            except IREE_ERRORS as error:
                raise DeviceError(f"cannot copy to {self.device}: {discovery.iree_message(error)}") from error

    def get_state(self) -> dict[str, np.ndarray]:
        """Copies of the weights that calls update."""
        with self._session.lock:
            self._session.prepare()
            return self._session.read_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Overwrites the named parts of the state: all of them or, after an error, none."""
        types = self._session.state_types
        if unknown := [name for name in state if name not in types]:
            known = dtypes.spell_names(types) or "none"
            raise LoadError(f"{dtypes.spell_names(unknown)} is not part of the module's state ({known})")
        arrays = {name: in_memory(checked(value, name, types[name])) for name, value in state.items()}
        with self._session.lock:
            self._session.prepare()
            self._session.write_state(arrays)

    def reset_state(self) -> None:
        """Returns the state to its values at load. Random operations go on with their sequence."""
        declared = self._session.program.manifest.weights
        names = [name for name in self._session.state_types if declared[name].role != "seed"]
        weight_files.require(self._session.missing)
        self.set_state({name: self._session.weights[name] for name in names})

    def save(self, path: PathLike) -> None:
        """Writes the module, and beside it the weights with the state as it is now."""
        session = self._session
        with session.lock:
            weights = WeightSet(session.program.manifest.weights)
            if not session.missing:
                session.prepare()
                weights = weights.filled_from(_LiveState(session))
            saving.save(Path(path), session.program, weights.filled_from(session.weights))

    def __reduce__(self) -> Any:
        raise UsageError(
            "a module cannot be pickled or copied: clone it, or save it and load it where it is needed"
        )

    def __repr__(self) -> str:
        return f"<fxkiln.Module {', '.join(self._functions)} on {self.device}>"


def _functions_of(session: Session, prefer_torch: bool) -> dict[str, Function]:
    function: Callable[..., Function] = Function
    if isinstance(session.device, CudaDevice):
        # Imported only here, for the sake of a cold start on the CPU.
        from .cuda.function import CudaFunction
        from .cuda.launcher import Launcher

        function = functools.partial(CudaFunction, launcher=Launcher(session, session.device))
    names = session.program.manifest.entry_points
    return {name: function(session, name, prefer_torch=prefer_torch) for name in names}


class _LiveState(Mapping[str, np.ndarray]):
    def __init__(self, session: Session) -> None:
        self._session = session

    def __getitem__(self, name: str) -> np.ndarray:
        return self._session.read_one(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._session.state_types)

    def __len__(self) -> int:
        return len(self._session.state_types)


def _is_tiny(manifest: Manifest) -> bool:
    if any(signature.symbols for signature in manifest.entry_points.values()):
        return False
    dispatches = manifest.report.dispatches
    work = sum(d.bytes_moved + d.flops // _FLOPS_PER_BYTE for d in dispatches if not d.at_load)
    return bool(dispatches) and work < _ONE_THREAD_BYTES


def threads_for(manifest: Manifest, threads: int | None) -> int:
    if threads is None:
        threads = 1 if _is_tiny(manifest) else min(machine.core_count(), _MAX_THREADS)
    if not isinstance(threads, int) or not 1 <= threads <= _MAX_THREADS:
        raise UsageError(f"threads must be a number from 1 to {_MAX_THREADS}, got {threads!r}")
    return threads


def device_for(manifest: Manifest, device: str | None, threads: int | None) -> Device:
    threads = threads_for(manifest, threads)
    check_not_forked(manifest.requirements.kind)
    return open_device(discovery.choose(device, manifest.requirements), threads)


def load(
    path: PathLike,
    *,
    device: str | None = None,
    weights: Weights | None = None,
    threads: int | None = None,
    seed: int | None = None,
) -> Module:
    """Loads a saved module.

    `device` is "cpu", "cuda", "vulkan" or a name such as "cuda:1"; by default, the best that fits.
    `weights`, a mapping or a .safetensors path, gives those that were not saved, or another checkpoint.
    `threads` is the number of CPU threads; by default, one for each core that the process may use.
    `seed` starts random operations; by default, it comes from torch if that is imported, or else the system.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a .vmfb file, got {type(path).__name__}")
    program, chosen = saving.open_saved(Path(path), weights)
    opened = device_for(program.manifest, device, threads)
    weight_files.require(chosen.missing)
    stored = chosen.on_file(verified=False)
    # One packed file serves one set of weights, and a checkpoint that is tried once must not displace it.
    is_usual = weights is None or (isinstance(weights, str | os.PathLike) and not program.manifest.saved)
    if opened.is_host and is_usual and packed.is_worthwhile(program, stored):
        return Module(Session(program, opened, stored, seed, packed.PackedFile(Path(path), program, stored)))
    weight_files.verify(stored)
    return Module(Session(program, opened, stored, seed))
