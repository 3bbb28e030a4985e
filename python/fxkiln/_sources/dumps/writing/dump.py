"""Writes a Case as a dump that fxkiln reads and that Python runs, and its values beside it."""

import contextlib
import keyword
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, fx

from ...._base.files import replacing
from ...._base.signature import TensorType
from ...._graph import stepping
from ...._graph.nodes import REAL
from ...._graph.own_primitives import GATHER_CLAMPED
from ...._graph.specs import DTYPES
from ...._runtime.tensors import as_array
from .. import targets
from .case import Case, is_size

_PLAIN = (bool, int, str, type(None), torch.dtype, torch.layout, torch.memory_format)
_MODES = ("_enter_autocast", "_exit_autocast")
_RESERVED = {"self", "torch", "math", "operator", "float", "complex", "slice", "min", "max", "reader"}
_MAIN = """
if __name__ == "__main__":
    from pathlib import Path

    import numpy

    def tensor(array):  # NumPy stores bfloat16 as two opaque bytes.
        if array.dtype.kind == "V":
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array)

    model = Repro()
{weights}    saved = numpy.load(Path(__file__).with_suffix(".npz"))
    print(model(*[{sizes}tensor(saved[name]) for name in saved]))
"""
_LOAD_WEIGHTS = """\
    from safetensors.torch import load_file

    model.load_state_dict(load_file(Path(__file__).with_suffix(".safetensors")))
"""


class UnprintableError(Exception):
    """The case holds something that a dump cannot."""


@dataclass(frozen=True)
class Files:
    dump: Path

    @property
    def inputs(self) -> Path:
        return self.dump.with_suffix(".npz")

    @property
    def weights(self) -> Path:
        return self.dump.with_suffix(".safetensors")


def input_values(case: Case) -> dict[str, Any]:
    sizes = {symbol.name: symbol.example for symbol in case.symbols}
    return sizes | {name_of(case, node): case.values[node] for node in case.with_role("input")}


def weight_values(case: Case) -> dict[str, Tensor]:
    return {_attribute(node): case.values[node] for node in case.with_role("weight")}


def save(case: Case, files: Files, heading: Sequence[str] = ()) -> None:
    """All the files are complete before the first takes the place of an old one."""
    arrays: Any = {name: v if isinstance(v, int) else as_array(v) for name, v in input_values(case).items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing(files.dump)).write(text(case, heading).encode())
        np.savez(stack.enter_context(replacing(files.inputs)), **arrays)
        if weights := weight_values(case):
            dense = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weights.items()}
            stack.enter_context(replacing(files.weights)).write(safetensors.torch.save(dense))


def name_of(case: Case, node: fx.Node) -> str:
    # `file` and `allow_pickle` are parameters of numpy.savez.
    taken = {*_RESERVED, "file", "allow_pickle", *(symbol.name for symbol in case.symbols)}
    return f"{node.name}_value" if node.name in taken or keyword.iskeyword(node.name) else node.name


def _attribute(node: fx.Node) -> str:
    return f"{node.name}_value" if hasattr(torch.nn.Module(), node.name) else node.name


def text(case: Case, heading: Sequence[str] = (), *, runnable: bool = True) -> str:
    sizes = [f'{symbol.name}: "Sym({symbol.name})"' for symbol in case.symbols]
    tensors = [f"{name_of(case, node)}{_annotation(node)}" for node in case.with_role("input")]
    weights = case.with_role("weight")
    lines = [*map(_comment, heading), "import math", "import operator", "", "import torch", ""]
    lines += [f"{symbol.name} = {symbol.example}" for symbol in case.symbols]
    lines += ["", "class Repro(torch.nn.Module):"]
    if weights:
        lines += ["    def __init__(self):", "        super().__init__()"]
        lines += [
            f"        self.register_buffer({_attribute(n)!r}, {_zeros(n.meta['type'])})" for n in weights
        ]
        lines.append("")
    lines.append(f"    def forward({', '.join(['self', *sizes, *tensors])}):")
    lines += [f"        {line}" for line in _body(case)]
    lines += ["", *_examples(case)]
    if runnable:
        plain = "int(saved[name]) if name in globals() else " if sizes else ""
        lines.append(_MAIN.format(weights=_LOAD_WEIGHTS if weights else "", sizes=plain))
    return "\n".join(lines)


def _examples(case: Case) -> list[str]:
    """As in Inductor's repros. It is the one form of dump that gives the values of dynamic sizes."""
    if not case.symbols:
        return []
    lines = ["", "def load_args(reader):"]
    lines += [f"    reader.symint({symbol.example}, expr={symbol.name!r})" for symbol in case.symbols]
    for node in case.with_role("input"):
        shape = "".join(f"{size}, " for size in node.meta["type"].shape).strip()
        lines.append(f"    reader.tensor(None, ({shape}), dtype={DTYPES[node.meta['type'].dtype]})")
    return [*lines, ""]


def _comment(line: str) -> str:
    return "# " + "".join(filter(str.isprintable, line))


def _zeros(declared: TensorType) -> str:
    return f"torch.zeros({list(declared.shape)}, dtype={DTYPES[declared.dtype]})"


def _annotation(node: fx.Node) -> str:
    declared = node.meta.get("type")
    if not isinstance(declared, TensorType):
        return ""
    if declared.dtype not in DTYPES:
        if node.op == "placeholder":
            raise UnprintableError(f"an input of type {declared.dtype}")
        return ""
    return f': "{declared.dtype.replace("bool", "b8")}[{", ".join(map(str, declared.shape))}]"'


def _body(case: Case) -> list[str]:
    lines, previous = [], None
    for node in case.graph.nodes:
        if node.op == "output":
            lines.append(f"return {_value(case, tuple(case.results))}")
        elif node.meta.get("role") != "input":
            origin = stepping.origin(node)
            if stepping.is_call(node) and not is_size(node) and origin != previous:
                place = f"{origin.file}:{origin.line}" if origin.line else origin.file
                lines.append(_comment(f"File: {place}{f', {origin.model}' if origin.model else ''}"))
                previous = origin
            lines.append(f"{name_of(case, node)}{_annotation(node)} = {_expression(case, node)}")
    return lines


def _expression(case: Case, node: fx.Node) -> str:
    if node.meta.get("role") == "weight":
        return f"self.{_attribute(node)}"
    if node.meta.get("role") == "literal":
        literal = case.values[node]
        elements = f"torch.tensor({_value(case, literal.tolist())}, dtype={literal.dtype})"
        return elements if literal.numel() else _zeros(node.meta["type"])
    if is_size(node):
        size = str(node.args[0])
        for function in ("floor", "ceil", "trunc", "sqrt"):
            size = size.replace(f"{function}(", f"math.{function}(")
        return f"float({size})" if node.target is REAL else size
    args = [_value(case, arg) for arg in node.args]
    args += [f"{name}={_value(case, value)}" for name, value in node.kwargs.items()]
    if node.op == "call_method" and targets.is_method(str(node.target)):
        return f"{args[0]}.{node.target}({', '.join(args[1:])})"
    if node.target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    if node.target is GATHER_CLAMPED:
        x, dim, index = args
        return f"{x}.gather({dim}, {index}.long().clamp(0, {x}.shape[{dim}] - 1))"
    return f"{_spelling(node)}({', '.join(args)})"


def _spelling(node: fx.Node) -> str:
    target: Any = node.target
    if getattr(target, "namespace", None) == "fxkiln":  # A dump must run where there is only PyTorch.
        raise UnprintableError(str(target))
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{target}"
    name = stepping.short_name(node)
    owners = ("operator.", "torch.", "torch.nn.functional.", "torch._C._nn.", "torch.Tensor.", "math.", "")
    for owner in (*owners, "torch._C._linalg.", "torch._C._special.", "torch._C._fft."):
        if name not in _MODES and targets.function(owner + name) is target:
            return owner + name
    raise UnprintableError(name)


def _value(case: Case, value: Any) -> str:
    if isinstance(value, fx.Node):
        return name_of(case, value)
    if isinstance(value, list):
        return f"[{', '.join(_value(case, item) for item in value)}]"
    if isinstance(value, tuple):
        return f"({', '.join(_value(case, item) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, slice):
        return f"slice{_value(case, (value.start, value.stop, value.step))}"
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, complex):
        return f"complex{_value(case, (value.real, value.imag))}"
    if isinstance(value, torch.device):
        return 'torch.device("cpu")'
    if value is ...:
        return "..."
    if isinstance(value, _PLAIN):
        return repr(value)
    raise UnprintableError(type(value).__name__)
