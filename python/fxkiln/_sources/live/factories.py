"""Live PyTorch from a file: a function that builds a model."""

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from ..._base.errors import CaptureError, Error, ReadError
from .failures import place_of


@dataclass(frozen=True)
class Factory:
    """What a factory returned, as the arguments of `capture`."""

    model: Any
    args: Any = ()
    kwargs: Any = None
    dynamic_shapes: Any = None


def run_factory(source: str) -> Factory:
    """Runs `file.py:factory`, which returns an ExportedProgram or `(model, args[, dynamic_shapes])`.

    `args` is a tuple of positional arguments or a mapping of keyword arguments.
    """
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise ReadError("no such file", source=file or source)
    # As for a script; the model may import its neighbours as late as when it is traced.
    if (directory := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.insert(0, directory)
    made = _call(file, name)
    if isinstance(made, ExportedProgram):
        return Factory(made)
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise CaptureError(
            f"{source} returned a {type(made).__name__}; it must return (model, args), "
            "(model, args, dynamic_shapes) or an ExportedProgram"
        )
    model, arguments, dynamic_shapes = (*made, None)[:3]
    if arguments is not None and hasattr(arguments, "keys"):
        return Factory(model, (), dict(arguments), dynamic_shapes)
    return Factory(model, arguments, None, dynamic_shapes)


def _call(file: str, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"fxkiln_factory_{Path(file).stem}", file)
    if spec is None or spec.loader is None:
        raise ReadError("not a Python file", source=file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(module, name, None)):
            raise CaptureError(f"{file} defines no function called {name!r}")
        return getattr(module, name)()
    except Error:
        raise
    except Exception as error:
        raise CaptureError(
            f"{file}:{name} raised {type(error).__name__}: {error}{place_of(error)}"
        ) from error
