"""Live PyTorch from a saved ExportedProgram."""

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from ..._base.errors import Error, ReadError
from ..._graph.graph import Graph
from .capture import from_program
from .failures import explaining
from .flat_model import quietly


def capture_pt2(path: str | Path) -> Graph:
    if not Path(path).is_file():
        raise ReadError("no such file", source=str(path))
    with contextlib.ExitStack() as stand_ins:
        try:
            with open(path, "rb") as file, quietly():
                programs = _described_programs(file)
                for name in {name for program in programs for name in _unregistered_classes(program)}:
                    stand_ins.enter_context(_standing_in_for(name))
                file.seek(0)
                # PyTorch 2.13's `export.load` also takes an older format, but hides why the present one
                # failed.
                program = load_pt2(file).exported_programs["model"] if programs else torch.export.load(file)
        except (Error, MemoryError):
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise ReadError(f"PyTorch cannot load the program: {reason}", source=str(path)) from error
        with explaining(str(path)):
            return from_program(program, str(path))


def _described_programs(file: Any) -> list[Any]:
    """Raises unless `file` is an archive from `torch.export.save`. One of the older format has none."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            found = [json.loads(archive.read(name)) for name in names if name.endswith("/models/model.json")]
        if found or "serialized_exported_program.json" in names:
            return found
    raise ReadError(
        "not an exported program: a checkpoint, a TorchScript file or an AOTInductor package holds no graph"
        "\n  try: torch.export.save(torch.export.export(model, args), 'model.pt2'), or file.py:factory",
        source=file.name,
    )


def _unregistered_classes(program: Any) -> Iterator[str]:
    signatures = [entry["signature"] for entry in program["graph_module"]["module_call_graph"]]
    pending = [json.loads(each[key])[1] for each in signatures if each for key in ("in_spec", "out_spec")]
    while pending:
        tree = pending.pop()
        pending += tree["children_spec"]
        if tree["type"] is not None and tree["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            yield tree["type"]


@contextlib.contextmanager
def _standing_in_for(name: str) -> Iterator[None]:
    """Registers a mapping for a class of arguments or results whose library has not been imported."""
    module, _, qualified_name = name.rpartition(".")
    kind = type(qualified_name, (dict,), {"__module__": module})

    def build(values: Any, context: Any) -> Any:
        values = list(values)
        # A dataclass records its fields that have values, and then those that are None.
        is_dataclass = isinstance(context, list) and len(context) == 2 and isinstance(context[0], list)
        keys, empty = context if is_dataclass else (context, [])
        if not isinstance(keys, list) or len(keys) != len(values):
            return tuple(values)
        return kind(zip(keys, values, strict=True), **dict.fromkeys(empty))

    pytree._private_register_pytree_node(
        kind, lambda mapping: (list(mapping.values()), list(mapping)), build, serialized_type_name=name
    )
    try:
        yield
    finally:
        pytree._deregister_pytree_node(kind)
        pytree.treespec_loads.cache_clear()
