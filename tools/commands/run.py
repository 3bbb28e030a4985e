"""Run a compiled module. This needs neither torch nor a compiler."""

import argparse
import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._base import dtypes
from ..._base.errors import LoadError, UsageError
from ..._base.files import replacing
from ..._base.progress import announce
from ..._runtime import saving, trees
from ..._runtime import weights as weight_files
from ..._runtime.module import Module, device_for
from ..._runtime.program import CompiledProgram
from ..._runtime.sampling import RandomWeights
from ..._runtime.session import Session
from ..._runtime.tensors import as_bytes
from .. import terminal, values

_PRINTED_ELEMENTS = 1024


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", metavar="MODULE.vmfb")
    parser.add_argument("--function", metavar="NAME", help="the entry point, if there are several")
    values.add_weights(parser)
    parser.add_argument(
        "--output",
        action="append",
        default=[],
        metavar="WHERE",
        help="where the next result goes: @y.npy, +y.npy to append, @y.bin, - to print, "
        "or nothing to drop it; updated inputs follow the results",
    )
    values.add_inputs(parser)
    values.add_device(parser)


def main(arguments: argparse.Namespace) -> int:
    path = Path(arguments.module)
    program = CompiledProgram.read(path)
    manifest = program.manifest
    names = list(manifest.entry_points)
    name = arguments.function or (names[0] if len(names) == 1 else "main")
    if name not in names:
        raise UsageError(
            f"the module has no entry point {name!r}; pass --function with one of {', '.join(names)}"
        )
    signature = manifest.entry_points[name]
    specs = [spec for spec in signature.inputs if spec.kind != "constant"]
    _check_outputs(arguments.output, len(signature.outputs) + sum(spec.mutated for spec in specs))

    device = device_for(manifest, arguments.device, arguments.threads)
    inputs = values.inputs(arguments, signature, manifest.samples[name], make_up=arguments.random_inputs)
    weights = saving.weights_for(path, program, arguments.weights or None)
    if arguments.random_inputs:
        for entry, each in manifest.entry_points.items():
            made_up = RandomWeights(each, manifest.samples[entry], weights.missing, values.seed(arguments))
            weights = weights.filled_from(made_up)
    try:
        weight_files.require(weights.missing)
    except LoadError as error:
        raise LoadError(f"{error}; --random-inputs makes them up") from error
    module = Module(Session(program, device, weights.on_file(), None))

    announce("run")
    outputs = trees.flatten(signature.output_tree, module[name](*trees.arguments(signature, inputs)))
    results = [(f"result[{n}]", value) for n, value in enumerate(outputs)]
    results += [
        (f"updated {spec.name}", value) for spec, value in zip(specs, inputs, strict=True) if spec.mutated
    ]
    _emit(results, arguments.output or ["-"] * len(results))
    return 0


def _check_outputs(places: Sequence[str], available: int) -> None:
    if len(places) > available:
        raise UsageError(
            f"there are {len(places)} --output options for {terminal.counted(available, 'result')}"
        )
    for place in places:
        if place not in ("", "-") and (place[0] not in "@+" or len(place) == 1):
            raise UsageError(f"cannot read --output={place}; write @y.npy, +y.npy or -")


def _emit(results: Sequence[tuple[str, Any]], places: Sequence[str]) -> None:
    files: dict[Path, list[Any]] = {}
    for (label, value), place in zip(results, places, strict=False):
        if place == "-":
            terminal.say(f"{label}: {_spell(value)}")
        elif place:
            path = Path(place[1:])
            if place[0] == "@":
                files[path] = []
            elif path not in files:
                files[path] = [path.read_bytes()] if path.is_file() else []
            files[path] += _serialise(label, value, as_npy=path.suffix != ".bin")
    # No file is replaced until all are written.
    with contextlib.ExitStack() as stack:
        for path, chunks in files.items():
            stack.enter_context(replacing(path)).writelines(chunks)


def _serialise(label: str, value: Any, *, as_npy: bool) -> list[Any]:
    array = np.asarray(value)
    if dtypes.name_of(array.dtype) not in dtypes.NUMPY:
        raise UsageError(f"{label} is {value!r}, which a file cannot hold; drop it with --output=")
    if not as_npy:
        return [as_bytes(array)]
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), as_bytes(array)]


def _spell(value: Any) -> str:
    """In the form that --input reads. A large tensor is summarised."""
    if not isinstance(value, np.ndarray):
        return repr(value)
    name = dtypes.name_of(value.dtype)
    prefix = "".join(f"{size}x" for size in value.shape) + name
    shown = (
        value.astype(np.uint8) if name == "bool" else value.astype(np.float32) if name == "bf16" else value
    )
    if value.size <= _PRINTED_ELEMENTS:
        return f"{prefix}={_nested(shown)}"
    start = " ".join(map(str, shown.reshape(-1)[:8]))
    with np.errstate(all="ignore"):
        mean = shown.mean(dtype=np.float64)
    return f"{prefix}={start} ... (min {shown.min()!s}, mean {mean:.6g}, max {shown.max()!s})"


def _nested(array: np.ndarray) -> str:
    if array.ndim <= 1:
        return " ".join(str(item).removesuffix(".0") for item in array.reshape(-1))
    return "".join(f"[{_nested(row)}]" for row in array)
