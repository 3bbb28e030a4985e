"""A module and its weights as two files that, whenever a save is cut short, still open as a pair.

A module names the checksums of its weights, and renaming it into place is what makes a save count. The new
weights wait as `NAME.irpa.new` until then, and a module that finds its weights there takes them.
"""

import contextlib
import dataclasses
import glob
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .._base import files
from .._base.errors import LoadError, UsageError
from .._base.progress import announce
from . import archive
from .archive import Stored, WeightFile
from .program import CompiledProgram
from .weights import Weights, WeightSet

Checksums = dict[str, int | None]


def _check_name(module: Path) -> None:
    if module.suffix == ".irpa" or not module.name:
        raise UsageError(f"{module} cannot name a module; use a name such as model.vmfb")


def _weights_paths(module: Path) -> list[Path]:
    """The usual place, then the one for when that belongs to something else."""
    _check_name(module)
    return [
        module.with_suffix(".irpa"),
        module.with_name(f"{module.name}{'' if module.suffix else '.own'}.irpa"),
    ]


def _waiting(weights: Path) -> Path:
    return Path(f"{os.path.realpath(weights)}.new")


def _checksums(stored: dict[str, Stored]) -> Checksums:
    return {name: entry.checksum for name, entry in stored.items()}


def _named_by(module: Path) -> Checksums:
    """The weights that the module at this path was saved with, if there is one."""
    with contextlib.suppress(LoadError, OSError):
        if CompiledProgram.is_at(module):
            return dict(CompiledProgram.read(module).manifest.saved)
    return {}


def _matching(module: Path, saved: Checksums) -> Iterator[tuple[Path, dict[str, Stored]]]:
    """Waiting weights come first, since a save that is under way renames them to the other name."""
    for weights in reversed(_weights_paths(module)):
        for path in (_waiting(weights), weights):
            if (stored := archive.contents_at(path)) and _checksums(stored) == saved:
                yield path, stored


def open_saved(path: Path, checkpoint: Weights | None) -> tuple[CompiledProgram, WeightSet]:
    """The module at `path` and its weights, even while another process saves over them."""
    while True:
        program = CompiledProgram.read(path)
        try:
            return program, weights_for(path, program, checkpoint)
        except LoadError:
            if _named_by(path) in (program.manifest.saved, {}):
                raise


def weights_for(path: Path, program: CompiledProgram, checkpoint: Weights | None) -> WeightSet:
    """The weights for the module at `path`: those of `checkpoint`, then those saved beside it."""
    declared, saved = program.manifest.weights, program.manifest.saved
    weights = (
        WeightSet(declared) if checkpoint is None else WeightSet.from_checkpoint(declared, checkpoint, saved)
    )
    if all(declared[name].role == "seed" for name in saved.keys() - weights.names):
        return weights
    for _, stored in _matching(path, dict(saved)):
        return weights.filled_from_file(stored)
    usual = _weights_paths(path)[0]
    archive.index(WeightFile.open(usual))  # Raises if it is missing or damaged.
    raise LoadError(
        f"{usual} does not hold the weights that {path} was saved with\n"
        "  try: to use another checkpoint on purpose, pass it as weights= or --weights"
    )


def save(path: Path, program: CompiledProgram, weights: WeightSet) -> None:
    announce("save", str(path))
    known = set(weights.names)
    types = {name: w.type for name, w in weights.declared.items() if name in known or w.role == "seed"}

    def write_module(file: BinaryIO, checksums: dict[str, int]) -> None:
        manifest = dataclasses.replace(program.manifest, saved=checksums)
        dataclasses.replace(program, manifest=manifest).write(file)

    _check_name(path)
    if stored := archive.contents_at(path):
        kind = "a checkpoint" if archive.PROGRESS in stored else "weights"
        raise UsageError(
            f"{path} holds {kind}, which the module would replace\n  try: save under another name"
        )
    if not types or (path.exists() and not path.is_file()):
        with files.replacing(path, durably=True) as file:
            return write_module(file, {})

    # Saves in one folder take turns, so that each finds the files as a finished or a dead save left them.
    with files.writing(path), files.opened_folder(path.parent) as folder:
        files.lock(folder)
        beside = _place_for_weights(path)
        for each in (path, beside):
            files.remove_abandoned_drafts(each)
        with files.drafting(path) as module, files.drafting(beside) as tensors:
            write_module(module.file, archive.write(tensors.file, types, weights.chunks))
            tensors.make_durable()
            module.make_durable()
            files.rename_durably(tensors.path, _waiting(beside))
            try:
                files.rename_durably(module.path, module.destination)
            except OSError:
                _waiting(beside).unlink()
                raise
            files.rename_durably(_waiting(beside), tensors.destination)


def _place_for_weights(module: Path) -> Path:
    usual, other = _weights_paths(module)
    own = [path for path, _ in _matching(module, _named_by(module))]
    for weights in (other, usual):
        if _waiting(weights) in own:  # The save that wrote this module was cut short.
            files.rename_durably(_waiting(weights), Path(os.path.realpath(weights)))
            own.append(weights)
    if other in own:
        return other
    if not (obstacle := _obstacle(usual, module)):
        return usual
    if _obstacle(other, module):
        raise UsageError(f"{usual} {obstacle}, and {other} is taken too\n  try: save under another name")
    warnings.warn(f"{usual} {obstacle}, so the weights of {module} go to {other}", stacklevel=4)
    return other


def _obstacle(weights: Path, module: Path) -> str | None:
    """Why saving `module` must not replace the file `weights`."""
    stored = archive.contents_at(weights)
    if archive.PROGRESS in stored:
        return "is a checkpoint"
    for sibling in sorted(module.parent.glob(f"{glob.escape(weights.stem)}*")):
        if sibling.name == module.name or sibling.suffix == ".irpa" or weights not in _weights_paths(sibling):
            continue
        places = [path for path, _ in _matching(sibling, _named_by(sibling))]
        if places[:1] in ([weights], [_waiting(weights)]):
            return f"holds the weights of {sibling.name}"
    if not stored and weights.exists() and not _named_by(module):
        return "is not one of fxkiln's files"
    return None
