"""Loads and runs what fxkiln compiled, with neither PyTorch nor a compiler.

The packages beneath this one are links to fxkiln's own.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._base.errors import CallError, ContextError, DeviceError, Error, LoadError, UsageError
from ._base.version import VERSION as __version__  # noqa: F401
from ._runtime.module import Module, load
from ._runtime.tensors import DeviceTensor

if TYPE_CHECKING:
    from ._runtime.generation.generator import Generator, load_generator
    from ._runtime.training.checkpoint import read_checkpoint
    from ._runtime.training.step import Step, load_step

__all__ = [
    "CallError",
    "ContextError",
    "DeviceError",
    "DeviceTensor",
    "Error",
    "Generator",
    "LoadError",
    "Module",
    "Step",
    "UsageError",
    "load",
    "load_generator",
    "load_step",
    "read_checkpoint",
]

# Imported on first use, for the sake of a cold start.
_HOMES = {
    "Generator": "generation.generator",
    "Step": "training.step",
    "load_generator": "generation.generator",
    "load_step": "training.step",
    "read_checkpoint": "training.checkpoint",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fxkiln_runtime' has no attribute {name!r}")
        return getattr(importlib.import_module(f"._runtime.{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
