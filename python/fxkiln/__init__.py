"""Compile PyTorch graphs, live or dumped as text, into IREE modules, and run them without PyTorch."""

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from ._base.errors import (
    CallError,
    CaptureError,
    CompileError,
    ContextError,
    DeviceError,
    Error,
    LoadError,
    ReadError,
    UnsupportedOpError,
    UsageError,
)
from ._base.version import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from ._api import capture, compile, read
    from ._decompose.custom import register_decomposition
    from ._generation import compile_generator
    from ._graph.graph import Graph
    from ._runtime.generation.generator import Generator, load_generator
    from ._runtime.module import Module, load
    from ._runtime.tensors import DeviceTensor
    from ._runtime.training.checkpoint import read_checkpoint
    from ._runtime.training.step import Step, load_step
    from ._stages import Compiled, Lowered
    from ._torch.step.step import compile_step

__all__ = [
    "CallError",
    "CaptureError",
    "CompileError",
    "Compiled",
    "ContextError",
    "DeviceError",
    "DeviceTensor",
    "Error",
    "Generator",
    "Graph",
    "LoadError",
    "Lowered",
    "Module",
    "ReadError",
    "Step",
    "UnsupportedOpError",
    "UsageError",
    "capture",
    "compile",
    "compile_generator",
    "compile_step",
    "load",
    "load_generator",
    "load_step",
    "read",
    "read_checkpoint",
    "register_decomposition",
]

# Imported on first use, so that running a module needs neither torch nor a compiler.
_HOMES = {
    "Compiled": "_stages",
    "DeviceTensor": "_runtime.tensors",
    "Generator": "_runtime.generation.generator",
    "Graph": "_graph.graph",
    "Lowered": "_stages",
    "Module": "_runtime.module",
    "Step": "_runtime.training.step",
    "capture": "_api",
    "compile": "_api",
    "compile_generator": "_generation",
    "compile_step": "_torch.step.step",
    "load": "_runtime.module",
    "load_generator": "_runtime.generation.generator",
    "load_step": "_runtime.training.step",
    "read": "_api",
    "read_checkpoint": "_runtime.training.checkpoint",
    "register_decomposition": "_decompose.custom",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fxkiln' has no attribute {name!r}")
        from ._graph.exclusive import tracing_alone

        # Two threads that enter PyTorch's circle of imports at different modules both fail.
        with (
            tracing_alone()
            if _HOMES[name].startswith(("_torch.", "_decompose."))
            else contextlib.nullcontext()
        ):
            value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
