"""Tensors on the command line, in iree-run-module's spelling."""

import argparse
import math
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base import dtypes
from .._base.errors import UsageError
from .._base.signature import Input, Signature
from .._runtime.sampling import random_inputs

if TYPE_CHECKING:
    from .._runtime.program import Sample

_TYPED = re.compile(r"((?:\d+x)*)(bf16|f16|f32|f64|bool|i1|(?:si|ui|i|u)(?:8|16|32|64))(?:=(.*))?", re.DOTALL)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="VALUE",
        help="the next input: @x.npy, 2x3xf32=1, '2xi64=4 7', 2x3xf32=@x.bin or a number; "
        "NAME=VALUE picks the input, and @all.npz gives several by name",
    )
    group.add_argument("--random-inputs", action="store_true", help="make up the missing inputs and weights")
    group.add_argument("--seed", type=int, default=0, help="the seed of made-up values (default 0)")
    group.add_argument(
        "--size", action="append", default=[], metavar="SYMBOL=N", help="a dynamic size of made-up inputs"
    )


def add_weights(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--weights",
        action="append",
        default=[],
        metavar="WHERE",
        help="a checkpoint: a .safetensors, .irpa, .pt or .bin file, an index of shards, a folder or a name "
        "on the Hugging Face hub; may be repeated",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("device")
    group.add_argument("--device", help="cpu, cuda, vulkan, or a name from `fxkiln devices`")
    group.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: one for each core)")


def varying(signature: Signature) -> list[Input]:
    return [spec for spec in signature.inputs if spec.kind != "constant"]


def given_inputs(words: Sequence[str], signature: Signature) -> dict[str, Any]:
    """The values of --input, by the name of the input."""
    specs = {spec.name: spec for spec in varying(signature)}
    given: dict[str, Any] = {}
    streams: dict[str, Iterator[np.ndarray]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        named = bool(equals) and name in specs and not _TYPED.fullmatch(word)
        for key, value in _parse(text if named else word, streams):
            chosen = name if named else key or next((free for free in specs if free not in given), None)
            if chosen is None:
                raise UsageError(f"too many inputs: there are {len(specs)} ({dtypes.spell_names(specs)})")
            if chosen not in specs:
                raise UsageError(f"{word} holds {chosen!r}, but the inputs are {dtypes.spell_names(specs)}")
            if chosen in given:
                raise UsageError(f"input {chosen} is given twice")
            given[chosen] = _fit(value, specs[chosen])
    return given


def _parse(text: str, streams: dict[str, Iterator[np.ndarray]]) -> list[tuple[str | None, Any]]:
    """`@` reads a file's first array, `+` its next one, and `*` all the rest."""
    if text.startswith("@") and text.endswith(".npz"):
        return list(_read_npz(text[1:]).items())
    if text[:1] in ("@", "+", "*") and not re.fullmatch(r"\+[\d.]+", text):
        path = text[1:]
        if text[0] == "@" or path not in streams:
            streams[path] = read_npy(path)
        arrays = list(streams[path]) if text[0] == "*" else [next(streams[path], None)]
        if any(array is None for array in arrays):
            raise UsageError(f"{path} holds no more arrays")
        return [(None, array) for array in arrays]
    if typed := _TYPED.fullmatch(text):
        return [(None, _typed(typed))]
    try:
        return [(None, _number(text))]
    except ValueError:
        raise UsageError(f"cannot read the input {text!r}; write @x.npy, 2x3xf32=1, or a number") from None


def _number(word: str) -> bool | int | float:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return int(word) if re.fullmatch(r"[+-]?\d+", word) else float(word)


def _typed(spelling: re.Match[str]) -> np.ndarray:
    shape = tuple(int(size) for size in spelling[1].split("x")[:-1])
    name = {"i1": "bool"}.get(spelling[2], spelling[2].replace("si", "i").replace("ui", "u"))
    dtype, contents, count = dtypes.NUMPY[name], spelling[3] or "0", math.prod(shape)
    try:
        if contents.startswith("@"):
            return np.frombuffer(bytearray(Path(contents[1:]).read_bytes()), dtype).reshape(shape)
        numbers = [_number(word) for word in re.findall(r"[^\s,\[\]]+", contents)]
        if len(numbers) not in (1, count):
            raise ValueError(f"it needs one value or {count}, and has {len(numbers)}")
        if name not in dtypes.FLOATS and any(isinstance(number, float) for number in numbers):
            raise ValueError(f"{name} takes whole numbers")
        values = np.array(numbers, dtype)
        return np.full(shape, values[0], dtype) if len(numbers) == 1 else values.reshape(shape)
    except (OSError, ValueError, OverflowError, MemoryError) as error:
        raise UsageError(f"cannot read the input {spelling[0][:60]!r}: {error}") from error


def read_npy(path: str) -> Iterator[np.ndarray]:
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            arrays: list[np.ndarray] = []
            while not arrays or file.tell() < os.fstat(file.fileno()).st_size:
                arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, EOFError, MemoryError) as error:
        raise UsageError(f"{path} is not a .npy file of numbers: {error}") from error
    return iter(arrays)


def _read_npz(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _fit(value: Any, spec: Input) -> Any:
    if not isinstance(value, np.ndarray):
        exact = (
            spec.type and not spec.type.shape and (spec.type.dtype in dtypes.FLOATS or isinstance(value, int))
        )
        return np.array(value, dtypes.NUMPY[spec.type.dtype]) if exact and spec.type else value
    if spec.type is None:
        return value.item() if value.ndim == 0 else value
    # The .npy format has no bfloat16, and records its two bytes as opaque.
    is_opaque_pair = value.dtype.kind == "V" and value.dtype.itemsize == 2
    return value.view(dtypes.NUMPY["bf16"]) if is_opaque_pair and spec.type.dtype == "bf16" else value


def inputs(
    arguments: argparse.Namespace,
    signature: Signature,
    samples: Sequence["Sample"],
    *,
    make_up: bool,
    call: int = 0,
) -> list[Any]:
    """The flat non-constant inputs. Those not given are made up if `make_up`, or if nothing reads them."""
    given = given_inputs(arguments.input, signature)
    missing = [spec for spec in varying(signature) if spec.name not in given and (spec.used or spec.mutated)]
    if missing and not make_up:
        names = (f"{spec.name} ({dtypes.spell(spec.type) if spec.type else 'int'})" for spec in missing)
        raise UsageError(
            f"no values for the inputs {dtypes.spell_names(names)}\n  try: --input, or --random-inputs"
        )
    symbols = {}
    for name, value in assignments(arguments.size, "--size", "s0=16").items():
        if name not in (known := [symbol.name for symbol in signature.symbols]):
            raise UsageError(f"--size: {name} is not one of the dynamic sizes ({', '.join(known) or 'none'})")
        if not value.isdecimal():
            raise UsageError(f"--size: {name} must be a whole number, got {value!r}")
        symbols[name] = int(value)
    return random_inputs(signature, samples, given, symbols=symbols, seed=seed(arguments) + call)


def seed(arguments: argparse.Namespace) -> int:
    if arguments.seed < 0:
        raise UsageError(f"--seed must not be negative, got {arguments.seed}")
    return int(arguments.seed)


def assignments(words: list[str], option: str, example: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in words]
    for name, equals, value in pairs:
        if not (name and equals and value):
            raise UsageError(f"{option} takes NAME=VALUE, such as {example}; got {name + equals + value!r}")
    return {name: value for name, _, value in pairs}
