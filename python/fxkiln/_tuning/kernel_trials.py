"""Runs trials of one kernel on a device: checks a candidate against the default, and races two plans."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from .._base.trials import Subject
from .._runtime.cuda.device import CudaDevice
from .._runtime.device import ELEMENT_TYPES, Device
from .._runtime.program import CompiledProgram
from .._runtime.session import Session
from . import operands
from .statistics import FEWEST_PAIRS, Timed, is_surely_below, ratios

_BYTE = np.dtype(np.uint8)
_MOST_COPIES, _MOST_COPIED_BYTES = 128, 96 << 20
_GLANCE_PAIRS, _HOPELESS = 3, 1.15
_SCREENING_SECONDS, _DECIDING_SECONDS = 0.05, 0.3
# A smaller gain is within what the place of a kernel's code and data in memory decides.
_LEAST_GAIN = 0.015


@dataclass(frozen=True)
class Trial:
    """A plan, and where its function is."""

    plan: str
    module: Path
    function: str


def clock_for(device: Device) -> Callable[[], float]:
    """Work that is all done by the calling thread can be timed whatever else the machine is doing."""
    return time.thread_time if device.is_host and device.threads == 1 else time.perf_counter


@functools.lru_cache(maxsize=16)
def session_of(module: Path, device: Device) -> Session:
    return Session(CompiledProgram.read(module), device, {}, None)


class _Tensor:
    def __init__(self, device: Device, data: np.ndarray, shape: tuple[int, ...], dtype: str) -> None:
        self._device, self._length = device, data.size
        self._whole = whole = device.upload(data, data.shape, "u8")
        if isinstance(device, CudaDevice):
            self.view = device.view_at(whole.address, data.size - operands.MARGIN_BYTES, shape, dtype)
        else:
            self.view = rt.HalBufferView(whole.get_buffer(), shape, ELEMENT_TYPES[dtype])

    def read(self) -> np.ndarray:
        return np.array(self._device.read(self._whole, self._length, _BYTE))


class _Case:
    """One draw of the operands, at one set of sizes."""

    def __init__(self, device: Device, subject: Subject, size: int, kind: str) -> None:
        self._device, self._subject, self._size, self._kind = device, subject, size, kind
        self.sizes = subject.sizes[size]
        self.written = [n for n, operand in enumerate(subject.operands) if operand.is_written]
        self._read = {n: self.fresh(n) for n in range(len(subject.operands)) if n not in self.written}

    def drawn(self, number: int) -> np.ndarray:
        operand = self._subject.operands[number]
        return operands.draw(operand, operand.shapes[self._size], self._kind, number)

    def fresh(self, number: int, data: np.ndarray | None = None) -> _Tensor:
        operand, data = self._subject.operands[number], self.drawn(number) if data is None else data
        return _Tensor(self._device, data, operand.shapes[self._size], operand.dtype)

    def tensors(self) -> list[_Tensor]:
        return [self._read.get(n) or self.fresh(n) for n in range(len(self._subject.operands))]

    def results(self, trial: Trial) -> list[np.ndarray]:
        tensors = self.tensors()
        session_of(trial.module, self._device).invoke(trial.function, _arguments(self.sizes, tensors), 0)
        return [tensors[n].read() for n in self.written]


def _arguments(sizes: Sequence[int], tensors: Sequence[_Tensor], leading: Sequence[Any] = ()) -> Any:
    arguments = rt.VmVariantList(len(leading) + len(sizes) + len(tensors))
    for each in leading:
        arguments.push_ref(each)
    for size in sizes:
        arguments.push_int(size)
    for tensor in tensors:
        arguments.push_ref(tensor.view)
    return arguments


class KernelTrials:
    """`weight_bytes` is how much a call of the whole module reads of its weights."""

    def __init__(self, device: Device, subject: Subject, default: Trial, weight_bytes: int) -> None:
        self.subject, self._device, self._default = subject, device, default
        session_of(default.module, device)  # Until a module is loaded, IREE 3.14 lists any view as null.
        self._first = _Case(device, subject, 0, operands.DRAWS[0])
        self._sets = self._copies(weight_bytes)
        self._turns = itertools.cycle([_arguments(self._first.sizes, each) for each in self._sets])

    def _copies(self, weight_bytes: int) -> list[list[_Tensor]]:
        """Operands to take in turn, so that a CPU finds its weights as far away as it does in the module."""
        case, tensors = self._first, self._first.tensors()
        if not self._device.is_host:
            return [tensors]
        constants = {n: tensors[n].read() for n, each in enumerate(self.subject.operands) if each.is_constant}
        own = sum(data.size for data in constants.values())
        count = min(min(weight_bytes, _MOST_COPIED_BYTES) // own, _MOST_COPIES) if own else 1
        return [tensors] + [
            [case.fresh(n, constants[n]) if n in constants else each for n, each in enumerate(tensors)]
            for _ in range(count - 1)
        ]

    @functools.cached_property
    def _expected(self) -> list[tuple[_Case, list[np.ndarray]]]:
        others = list(itertools.product(range(len(self.subject.sizes)), operands.DRAWS))[1:]
        cases = [self._first, *(_Case(self._device, self.subject, *other) for other in others)]
        return [(case, case.results(self._default)) for case in cases]

    def can_be_checked(self) -> bool:
        return all(
            any(
                operands.is_telling(case.drawn(number), results[place], self.subject.operands[number].dtype)
                for case, results in self._expected[: len(operands.DRAWS)]
            )
            for place, number in enumerate(self._first.written)
        )

    def fault(self, trial: Trial) -> str | None:
        """The last case goes first: what the timed launches left in scratch memory would suit the first."""
        for case, results in reversed(self._expected):
            for number, got, want in zip(case.written, case.results(trial), results, strict=True):
                dtype = self.subject.operands[number].dtype
                if fault := operands.difference(got, want, dtype, self.subject.tolerance):
                    return fault
        return None

    def seconds(self, trial: Trial) -> float:
        timed = self._timed(trial)
        return statistics.median(timed() for _ in range(_GLANCE_PAIRS)) / self.subject.repeats

    def race(self, champion: Trial, challenger: Trial) -> tuple[float, bool]:
        """The challenger's time over the champion's, and whether it wins beyond noise."""
        pair = self._timed(champion), self._timed(challenger)
        if min(glance := ratios(*pair, _GLANCE_PAIRS, 0)) > _HOPELESS:
            return statistics.median(glance), False
        screened = statistics.median(glance + ratios(*pair, _GLANCE_PAIRS + 1, _SCREENING_SECONDS))
        if screened > 1 - _LEAST_GAIN:
            return screened, False
        # Afresh, since of many candidates some pass the screening by luck.
        deciding = ratios(*pair, 2 * FEWEST_PAIRS, _DECIDING_SECONDS)
        ratio = statistics.median(deciding)
        return ratio, ratio <= 1 - _LEAST_GAIN and is_surely_below(deciding, 1)

    def _timed(self, trial: Trial) -> Timed:
        device, clock = self._device, clock_for(self._device)
        session = session_of(trial.module, device)
        name = trial.function + "_timed" * (self.subject.repeats > 1)
        graph = self._recorded(session, name) if isinstance(device, CudaDevice) else None

        def timed() -> float:
            arguments, start = next(self._turns), clock()
            if isinstance(device, CudaDevice):
                device.execute(graph)
            else:
                session.invoke(name, arguments, 0)
            return clock() - start

        timed()
        return timed

    @functools.cached_property
    def _status(self) -> _Tensor:
        return _Tensor(self._device, np.zeros(4 + operands.MARGIN_BYTES, _BYTE), (1,), "i32")

    def _recorded(self, session: Session, name: str) -> Any:
        """As a CUDA graph, which is how a module's launches run."""
        as_graph = rt.VmVariantList(1)
        as_graph.push_int(1)
        commands = session.invoke("__begin", as_graph, 1).get_as_object(0, rt.HalCommandBuffer)
        leading = commands, self._status.view
        session.invoke(f"{name}.record", _arguments(self._first.sizes, self._sets[0], leading), 1)
        commands.end()
        return commands
