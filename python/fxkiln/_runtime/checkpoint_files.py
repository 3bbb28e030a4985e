"""Finds the tensors of a checkpoint as users have it: a file, shards, a folder or a name on the hub."""

import json
import os
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._base import dtypes
from .._base.errors import LoadError
from .._base.files import PathLike
from .._base.progress import announce
from . import archive
from .archive import WeightFile

Tensors = Mapping[str, Any]

# In the order in which transformers looks for them.
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".safetensors", ".irpa", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
_PICKLES = (b"PK\x03\x04", b"\x80\x02")
_NOT_WEIGHTS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file that it stands for\n  try: git lfs pull",
    b"GGUF": "is a GGUF file, whose tensors llama.cpp has renamed and quantised\n"
    "  try: the model's own .safetensors, with precision= to quantise it",
}


def parts_of(source: PathLike) -> list[Tensors]:
    """The tensors of each file of the checkpoint."""
    text, path = os.fspath(source), Path(source)
    if path.is_dir():
        return _in_folder(path)
    if not os.path.lexists(path) and (text.startswith("hf:") or _is_hub_name(source)):
        name = text.removeprefix("hf:")
        return _in_folder(Path(name)) if os.path.isdir(name) else _on_hub(name)
    return _in_file(path, lambda name: path.parent / name)


def _is_hub_name(source: PathLike) -> bool:
    """What looks like a mistyped path is not sent to the hub."""
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        return False
    return not source.endswith((*_SUFFIXES, ".json")) and not os.path.lexists(source.split("/")[0])


def _in_folder(folder: Path) -> list[Tensors]:
    found = [folder / name for name in _USUAL_FILES if (folder / name).exists()][:1]
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json"):
        found = found or sorted(folder.glob(pattern))
    found = found or sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES)
    if not found:
        raise LoadError(f"the folder {folder} holds no file of weights")
    shards = {match and match.groups() for match in (_SHARD.fullmatch(path.name) for path in found)}
    if len(shards) == 1 and (series := shards.pop()):
        if len(found) != int(series[1]):
            raise LoadError(f"{folder} holds {len(found)} of the {int(series[1])} shards of {series[0]}")
    elif len(found) > 1:
        names = dtypes.spell_names(path.name for path in found)
        raise LoadError(f"the folder {folder} holds several checkpoints ({names})\n  try: name one of them")
    return [part for path in found for part in _in_file(path, lambda name: folder / name)]


def _on_hub(name: str) -> list[Tensors]:
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise LoadError(
            f"there is no file or folder {name}\n  try: for a model on the hub, pip install huggingface_hub"
        ) from error

    def download(file: str) -> Path:
        announce("download", f"{name}/{file}")
        return Path(hub.hf_hub_download(name, file))

    reason = "it has no file of weights under a usual name"
    for file in _USUAL_FILES:
        try:
            return _in_file(download(file), download)
        except hub.errors.EntryNotFoundError as error:
            # Without a network, a later name may still be in the cache.
            reason = "it cannot be reached" if isinstance(error, FileNotFoundError) else reason
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            break
    raise LoadError(f"there is no file or folder {name}, and the hub does not give it: {reason}")


def _in_file(path: Path, sibling: Callable[[str], Path]) -> list[Tensors]:
    return _in_shards(path, sibling) if path.suffix == ".json" else [_tensors(path)]


def _in_shards(index: Path, sibling: Callable[[str], Path]) -> list[Tensors]:
    try:
        homes = dict(json.loads(index.read_bytes())["weight_map"])
        if any(Path(name).name != name for name in homes.values()):
            raise ValueError("a shard lies in another folder")
    except OSError as error:
        raise LoadError(f"cannot read {index}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise LoadError(f"{index} is not an index of shards that lie beside it") from error
    shards = {name: _tensors(sibling(name)) for name in sorted(set(homes.values()))}
    if lost := [key for key, name in homes.items() if key not in shards[name]]:
        raise LoadError(f"{index} does not belong to its shards: they lack {dtypes.spell_names(lost)}")
    return [{key: shard[key] for key in shard if homes.get(key) == name} for name, shard in shards.items()]


def _tensors(path: Path) -> Tensors:
    file = WeightFile.open(path)
    start = file.read(0, min(32, file.size))
    for magic, cause in _NOT_WEIGHTS.items():
        if start.startswith(magic):
            raise LoadError(f"{path} {cause}")
    # A .safetensors file begins with the length of its JSON, which can look like either.
    return (
        _unpickled(path, start) if start.startswith(_PICKLES) and start[8:9] != b"{" else archive.index(file)
    )


def _unpickled(path: Path, start: bytes) -> Tensors:
    try:
        import torch
    except ImportError as error:
        raise LoadError(
            f"{path} is one of PyTorch's files, and PyTorch is not installed\n  try: a .safetensors file"
        ) from error
    try:
        held = torch.load(path, "cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except pickle.UnpicklingError as error:
        raise LoadError(
            f"{path} holds objects other than tensors, and reading those would run code\n"
            "  try: torch.save(model.state_dict(), ...)"
        ) from error
    except Exception as error:  # What PyTorch raises for a damaged file depends on where the damage lies.
        raise LoadError(f"{path} is damaged, or is not a state dict that torch.save wrote") from error

    def tensors_of(value: Any) -> dict[str, Any]:
        items = value.items() if isinstance(value, Mapping) else ()
        return {key: each for key, each in items if isinstance(key, str) and isinstance(each, torch.Tensor)}

    # A training checkpoint has the state dict as one of its entries.
    entries = held.items() if isinstance(held, Mapping) else ()
    inner = {key: found for key, value in entries if (found := tensors_of(value))}
    if len(inner) > 1:
        raise LoadError(
            f"{path} holds several state dicts ({dtypes.spell_names(inner)})\n"
            "  try: torch.load it, and give the one that you mean"
        )
    if not (tensors := next(iter(inner.values()), None) or tensors_of(held)):
        raise LoadError(f"{path} holds no state dict")
    return tensors
