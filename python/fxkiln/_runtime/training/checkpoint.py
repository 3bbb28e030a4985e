"""A checkpoint: one parameter archive that holds all of a step's state and its progress."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._base.errors import LoadError, UsageError
from ..._base.files import PathLike, replacing
from ..._base.signature import TensorType
from .. import archive
from ..archive import PROGRESS, Stored, WeightFile
from ..program import CompiledProgram
from ..tensors import as_bytes
from ..weights import in_memory
from . import state_dicts
from .progress import Progress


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
        """Without the frozen tensors, if the checkpoint left them out."""
        recipe = self._progress.recipe
        held = {key: name for key, name in recipe.model_keys.items() if name not in self._progress.left_out}
        return state_dicts.model_state(dataclasses.replace(recipe, model_keys=held), self._read)

    def optimizer_state_dict(self) -> dict[str, Any]:
        return state_dicts.optimizer_state(self._progress.recipe, self._progress.param_groups, self._read)

    def scaler_state_dict(self) -> dict[str, Any]:
        return state_dicts.scaler_state(self._progress.recipe, self._read)

    def _read(self, name: str) -> np.ndarray:
        return in_memory(self._tensors[name])


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Opens a checkpoint, and checks every tensor in it."""
    tensors = archive.index(WeightFile.open(as_path(path)))
    if PROGRESS not in tensors:
        raise LoadError(f"{path} holds weights, but is not a checkpoint of a training step")
    for name, stored in tensors.items():
        if not stored.is_intact():
            raise LoadError(f"{path} is damaged: the checksum of {name} does not match")
    return Checkpoint(Progress.decode(b"".join(tensors.pop(PROGRESS).chunks()), str(path)), tensors)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path, got {type(path).__name__}")
    return Path(path)


def write(path: Path, progress: Progress, types: Mapping[str, TensorType], read: state_dicts.Reader) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    there = archive.contents_at(path)
    if (there and PROGRESS not in there) or CompiledProgram.is_at(path):
        raise UsageError(
            f"{path} holds {'weights' if there else 'a module'}, which the checkpoint would replace\n"
            "  try: save under another name"
        )
    text = progress.encode().encode()
    with replacing(path, durably=True) as file:
        archive.write(
            file,
            {PROGRESS: TensorType("u8", (len(text),)), **types},
            lambda name: [text if name == PROGRESS else as_bytes(read(name))],
        )
