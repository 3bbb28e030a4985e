"""Reading the torch dialect: names, types, symbolic shapes, constants and locations.

Torch types are opaque in the Python bindings, so this is the one place that parses their text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from iree.compiler import ir

from .._base.report import SourceOp

Shape = tuple[int | str | None, ...]  # A string is an expression over symbols; None is unknown.

SHAPES_ATTRIBUTE = "fxkiln.shapes"
_TENSOR_TYPE = re.compile(r"!torch\.vtensor<\[([^\]]*)\],\s*(.+)>")


def op_name(op: ir.Operation) -> str:
    """The name as FX spells it, without a default overload: aten.add.Tensor, aten.mm."""
    name = op.name
    if name == "torch.operator":
        name = ir.StringAttr(op.attributes["name"]).value
    return name.removeprefix("torch.").removesuffix(".default")


def functions(module: ir.Module) -> list[ir.Operation]:
    return [op.operation for op in module.body.operations if op.operation.name == "func.func"]


def function_name(function: ir.Operation) -> str:
    return ir.StringAttr(function.attributes["sym_name"]).value


def body(function: ir.Operation) -> list[ir.Operation]:
    return [op.operation for op in function.regions[0].blocks[0].operations]


def attribute_at(function: ir.Operation, kind: str, position: int, name: str) -> Any:
    """An attribute of an argument (`kind` "arg_attrs") or of a result ("res_attrs"), or None."""
    if kind not in function.attributes:
        return None
    attributes: Any = ir.DictAttr(ir.ArrayAttr(function.attributes[kind])[position])
    return attributes[name].value if name in attributes else None


@lru_cache(maxsize=4096)
def _parse_type(text: str) -> tuple[tuple[int | None, ...], str] | None:
    match = _TENSOR_TYPE.fullmatch(text)
    if match is None:
        return None
    sizes = tuple(None if size.strip() == "?" else int(size) for size in match[1].split(",") if size)
    return sizes, "bool" if match[2] == "i1" else match[2].replace("si", "i").replace("ui", "u")


def is_tensor(value: ir.Value) -> bool:
    return _parse_type(str(value.type)) is not None


def dtype(value: ir.Value) -> str:
    parsed = _parse_type(str(value.type))
    return parsed[1] if parsed else ""


def _split_sizes(text: str) -> Iterator[str]:
    depth = start = 0
    for position, character in enumerate(text + ","):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            yield text[start:position].strip()
            start = position + 1


def shape(value: ir.Value) -> Shape:
    parsed = _parse_type(str(value.type))
    if parsed is None or None not in parsed[0]:
        return parsed[0] if parsed else ()
    text = None
    if (op := producer(value)) is None:
        argument = ir.BlockArgument(value)
        text = attribute_at(argument.owner.owner.operation, "arg_attrs", argument.arg_number, "fxkiln.shape")
    elif SHAPES_ATTRIBUTE in op.attributes:
        shapes = ir.ArrayAttr(op.attributes[SHAPES_ATTRIBUTE])
        text = ir.StringAttr(shapes[ir.OpResult(value).result_number]).value
    if text is None:
        return parsed[0]
    return tuple(
        name if size is None else size for size, name in zip(parsed[0], _split_sizes(text), strict=True)
    )


def same_shape(left: ir.Value, right: ir.Value) -> bool:
    return shape(left) == shape(right) and None not in shape(left)


def tensor_type(sizes: Shape, element: str) -> ir.Type:
    spelled = {"i": f"s{element}", "u": f"ui{element[1:]}"}.get(element[0], element.replace("bool", "i1"))
    dims = ",".join(str(size) if isinstance(size, int) else "?" for size in sizes)
    return ir.Type.parse(f"!torch.vtensor<[{dims}],{spelled}>")


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The operation that defines `value`, if it has one of `names` or none is given."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        return None
    return owner.operation if not names or op_name(owner.operation) in names else None


def use_count(value: ir.Value) -> int:
    return sum(1 for _ in value.uses)


class _NotConstant:
    def __repr__(self) -> str:
        return "NOT_CONSTANT"


NOT_CONSTANT = _NotConstant()


def constant(value: ir.Value) -> Any:
    """A scalar, string, None or list as a Python value, else NOT_CONSTANT."""
    op: Any = producer(value)
    name = op.name if op is not None else ""
    if name == "torch.constant.none":
        return None
    if name.startswith("torch.constant."):
        return op.attributes["value"].value
    if name == "torch.prim.ListConstruct":
        items = [constant(item) for item in op.operands]
        return NOT_CONSTANT if any(item is NOT_CONSTANT for item in items) else items
    return NOT_CONSTANT


def number(value: ir.Value) -> float | None:
    """A constant that is a number."""
    known = constant(value)
    return known if isinstance(known, int | float) else None


def kept_axes(reduction: ir.Operation, keepdim: int = 2) -> list[int] | None:
    """The sorted axes of a reduction that keeps them. `keepdim` is the position of that operand."""
    rank, dims = len(shape(reduction.operands[0])), constant(reduction.operands[1])
    if constant(reduction.operands[keepdim]) is not True or not isinstance(dims, list) or rank == 0:
        return None
    return sorted(dim % rank for dim in dims)


def literal_bytes(op: ir.Operation) -> tuple[bytes, bool]:
    """The elements of a torch.vtensor.literal, and whether they are one element repeated."""
    attribute: Any = op.attributes["value"]
    if str(attribute.type.element_type) == "bf16":
        # IREE 3.14's bindings cannot give bf16 to NumPy, but its bits are those of an i16 of the same
        # spelling.
        words = str(attribute).rsplit(":", 1)[0]
        if '"' not in words:
            wide = ir.Attribute.parse(
                f"{words}: {ir.RankedTensorType.get(attribute.type.shape, ir.F32Type.get())}"
            )
            bits = np.array(ir.DenseElementsAttr(wide)).ravel().view(np.uint32)
            # Infinities and NaNs are printed as their 16 bits; other values round to nearest.
            narrow = np.where(bits < 2**16, bits * (bits > 0x7F00), (bits + 0x8000) >> 16).astype(np.uint16)
        else:
            narrow = np.frombuffer(bytes.fromhex(words.split('"')[1][2:]), np.uint16)
        return (narrow[:1] if attribute.is_splat else narrow).tobytes(), attribute.is_splat
    if str(attribute.type.element_type) == "i1":
        count = 1 if attribute.is_splat else len(attribute)
        return bytes(bool(attribute[position]) for position in range(count)), attribute.is_splat
    elements = np.asarray(ir.DenseElementsAttr(attribute))
    return (elements.flat[:1] if attribute.is_splat else elements).tobytes(), attribute.is_splat


def source_op(op: ir.Operation) -> SourceOp:
    location: Any = op.location
    node = ""
    if isinstance(location, ir.NameLoc):
        node, location = location.name_str, location.child_loc
    if isinstance(location, ir.FileLineColLoc):
        return SourceOp(op_name(op), node, f"{location.filename}:{location.start_line}")
    return SourceOp(op_name(op), node, node or "an unknown place")
