"""A checkpoint: one parameter archive that holds all of a step's state and its progress."""

import contextlib
import fcntl
import glob
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..._base.errors import LoadError, UsageError
from ..._base.files import PathLike
from ..._base.signature import TensorType
from .. import archive
from ..archive import Stored, WeightFile
from ..tensors import as_bytes
from ..weights import in_memory
from . import state_dicts
from .progress import Progress

_PROGRESS = "fxkiln:progress"


class Checkpoint:
    """A checkpoint's contents. Tensors are torch's if torch is imported, and otherwise NumPy's."""

    def __init__(self, progress: Progress, tensors: Mapping[str, Stored]) -> None:
        self._progress = progress
        self._tensors = tensors

    @property
    def batches(self) -> int:
        """How many batches the step had taken."""
        return self._progress.batches

    @property
    def extra(self) -> Any:
        return self._progress.extra

    def state_dict(self) -> dict[str, Any]:
        return state_dicts.model_state(self._progress.recipe, self._read)

    def optimizer_state_dict(self) -> dict[str, Any]:
        return state_dicts.optimizer_state(self._progress.recipe, self._progress.param_groups, self._read)

    def scaler_state_dict(self) -> dict[str, Any]:
        return state_dicts.scaler_state(self._progress.recipe, self._read)

    def _read(self, name: str) -> np.ndarray:
        return in_memory(self._tensors[name])


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Opens a checkpoint, and checks every tensor in it."""
    tensors = archive.index(WeightFile.open(as_path(path)))
    if _PROGRESS not in tensors:
        raise LoadError(f"{path} holds weights, but is not a checkpoint of a training step")
    for name, stored in tensors.items():
        if not stored.is_intact():
            raise LoadError(f"{path} is damaged: the checksum of {name} does not match")
    return Checkpoint(Progress.decode(b"".join(tensors.pop(_PROGRESS).chunks()), str(path)), tensors)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path, got {type(path).__name__}")
    return Path(path)


def write(path: Path, progress: Progress, types: Mapping[str, TensorType], read: state_dicts.Reader) -> None:
    text = progress.encode().encode()
    try:
        with _durably_replacing(Path(os.path.realpath(path))) as file:
            archive.write(
                file,
                {_PROGRESS: TensorType("u8", (len(text),)), **types},
                lambda name: [text if name == _PROGRESS else as_bytes(read(name))],
            )
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def _durably_replacing(path: Path) -> Iterator[BinaryIO]:
    """After a kill or a power cut, `path` holds the old contents or the new."""
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    _remove_abandoned(path)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _remove_abandoned(path: Path) -> None:
    """A writer locks its file before the first byte, and the lock ends with the process."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
