"""Reads graph dumps. A dump is parsed, never executed."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, BinaryIO

from ..._base.errors import Error, ReadError, UsageError
from . import limits
from .catalogue import GraphInfo, describe, find_dumps, parse_selected
from .text import load

if TYPE_CHECKING:
    from ..._graph.graph import Graph
    from ..._runtime.weights import Weights as Checkpoint

__all__ = ["GraphInfo", "list_graphs", "read", "read_text"]

Path = str | os.PathLike[str]
_STANDARD_INPUT = "<stdin>"


class ReaderFault(ReadError):
    """An exception that no reader foresaw. To the fuzzer, it is a finding."""


def read(
    source: Path,
    weights: "Checkpoint | None" = None,
    shapes: Mapping[str, Any] | None = None,
    select: int | None = None,
) -> "Graph":
    """The graph in the file `source`, or on standard input for "-"."""
    name, data = _contents(source)
    return read_text(data, weights, shapes, select, name=name)


def read_text(
    text: str | bytes,
    weights: "Checkpoint | None" = None,
    shapes: Mapping[str, Any] | None = None,
    select: int | None = None,
    *,
    name: str = "<text>",
) -> "Graph":
    if not isinstance(shapes, Mapping | None):
        raise UsageError(
            f"shapes must be a mapping such as {{'x': '1x128xi64'}}, not {type(shapes).__name__}"
        )
    # PyTorch's warnings are for the author of a model's code, and would point into fxkiln.
    with _errors_naming(name), warnings.catch_warnings(action="ignore"):
        program = parse_selected(text, select, shapes or {})
        from .build import build
        from .weights import Weights

        return build(program, name, Weights(weights), shapes or {})


def list_graphs(source: Path) -> list[GraphInfo]:
    name, data = _contents(source)
    with _errors_naming(name):
        return describe(find_dumps(load(data)))


@contextmanager
def _errors_naming(source: str) -> Iterator[None]:
    try:
        yield
    except ReadError as error:
        if error.source is not None:
            raise
        raise ReadError(error.reason, source=source, line=error.line) from error.__cause__
    except RecursionError:
        raise ReadError("an expression nests too deeply", source=source) from None
    except (Error, OSError):
        raise
    except Exception as error:
        raise ReaderFault(
            f"the reader failed on this file, which is a fault in fxkiln ({type(error).__name__}: {error})",
            source=source,
        ) from error


def _contents(source: Path) -> tuple[str, bytes]:
    name = os.fspath(source)
    if name == "-":
        return _STANDARD_INPUT, _standard_input(sys.stdin.buffer)
    if "\n" in name:
        raise UsageError("expected the path of a dump, not its text: save it to a file first")
    try:
        with open(name, "rb") as file:
            if os.fstat(file.fileno()).st_size > limits.FILE_BYTES:
                raise _too_large(name)
            return name, _read_within_limit(file, name)
    except (OSError, ValueError) as error:
        raise ReadError(f"cannot read the file: {getattr(error, 'strerror', error)}", source=name) from None


@cache
def _standard_input(stream: BinaryIO) -> bytes:
    """Kept, since a stream can be read only once and `inspect` both lists and reads."""
    return _read_within_limit(stream, _STANDARD_INPUT)


def _read_within_limit(file: BinaryIO, name: str) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(2**24):
        chunks.append(chunk)
        size += len(chunk)
        if size > limits.FILE_BYTES:
            raise _too_large(name)
    return b"".join(chunks)


def _too_large(name: str) -> ReadError:
    return ReadError(
        f"the file is larger than {limits.FILE_BYTES // 2**20:,} MiB, which is the limit", source=name
    )
