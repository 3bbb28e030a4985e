"""Maps a torch-dialect op back to the PyTorch call that it stands for, by the op's schema."""

import re
from typing import Any

import torch

from ...._base.errors import ReadError
from .. import targets
from ..brackets import words
from ..literals import CPU
from ..program import Kind

# The codes of c10::ScalarType, in order.
_DTYPES = [
    getattr(torch, name)
    for name in words(
        """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8
    quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2
    float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64"""
    )
]
_ENUMS: dict[str, list[Any]] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided],
    "MemoryFormat": [
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ],
}
# TorchScript's arithmetic on numbers and lists.
_SCALAR_FUNCTIONS = {
    name: f"operator.{name}" for name in words("""add sub mul floordiv neg eq ne lt le gt ge pow abs""")
}
_SCALAR_FUNCTIONS |= {name: f"math.{name}" for name in ("ceil", "floor", "sqrt", "log")}
_SCALAR_FUNCTIONS |= {
    "div": "operator.truediv",
    "remainder": "operator.mod",
    "__and__": "operator.and_",
    "__or__": "operator.or_",
    "__not__": "torch.sym_not",
    "__is__": "operator.is_",
    "__isnot__": "operator.is_not",
    "__getitem__": "operator.getitem",
    "len": "len",
    "Int": "int",
    "Float": "float",
    "min": "min",
    "max": "max",
}
_METHODS = {"size": "size", "dim": "dim", "numel": "numel", "IntImplicit": "item", "ScalarImplicit": "item"}
_METHODS |= {"FloatImplicit": "item", "item": "item", "Int": "item", "Float": "item", "Bool": "item"}

Call = tuple[Kind, str, tuple[Any, ...], dict[str, Any]]


def call_for(op: str, operands: list[Any], takes_tensors: bool, gives_tensors: bool, line: int) -> Call:
    """`op` is spelled like aten.add.Tensor."""
    op = re.sub(r"[._]hacked_twin$", "", op.removeprefix("valsem.").removeprefix("pseudo."))
    namespace, name, overload = [*op.split(".", 2), "", ""][:3]
    if namespace in ("aten", "prim") and not gives_tensors:
        if takes_tensors and name in _METHODS:
            return "call_method", _METHODS[name], tuple(operands), {}
        if not takes_tensors and name == "slice" and len(operands) == 4:
            return "call_function", "operator.getitem", (operands[0], slice(*operands[1:])), {}
        if not takes_tensors and name == "Bool":
            return "call_function", "operator.ne", (*operands, 0), {}
        if not takes_tensors and name in _SCALAR_FUNCTIONS:
            return "call_function", _SCALAR_FUNCTIONS[name], tuple(operands), {}
    if (name, overload) == ("__getitem__", "t"):
        return "call_function", "operator.getitem", tuple(operands), {}
    if name == "tensor" and len(operands) == 4:
        return (
            "call_function",
            "torch.tensor",
            (operands[0],),
            {"dtype": _decode("ScalarType", operands[1], line)},
        )
    target = f"torch.ops.{namespace}.{name}.{overload or 'default'}"
    function = targets.function(target)
    if namespace == "quantized_decomposed" and function is not None:
        count = 5 + name.endswith("channel")
        dtypes = [_decode("ScalarType", code, line) for code in operands[count:]]
        options = {"out_dtype": dtypes.pop()} if len(dtypes) == 2 else {}
        return "call_function", target, (*operands[:count], *dtypes), options
    if isinstance(function, torch._ops.OpOverloadPacket):
        # The overload is gone, or was never PyTorch's: take the first that has room for the operands.
        fitting = (getattr(function, other) for other in function.overloads())
        function = next((f for f in fitting if len(f._schema.arguments) == len(operands)), None)
        target = target if function is None else f"torch.ops.{namespace}.{name}"
    if not isinstance(function, torch._ops.OpOverload):
        return "call_function", target, tuple(operands), {}
    arguments = function._schema.arguments
    if len(operands) > len(arguments):
        raise ReadError(f"{op} takes {len(arguments)} operands, not {len(operands)}", line=line)
    if name in ("convolution", "_convolution") and operands[7:8] == [[]]:
        operands = [*operands[:7], [0], *operands[8:]]  # torch-mlir's way to write no output padding.
    args, kwargs = [], {}
    for argument, operand in zip(arguments, operands, strict=False):
        value = _decode(str(argument.real_type), operand, line)
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return "call_function", target, tuple(args), kwargs


def _decode(kind: str, value: Any, line: int) -> Any:
    kind = kind.removeprefix("Optional[").removesuffix("]")
    if kind == "Device" and value is not None:
        return CPU
    if kind not in _ENUMS or type(value) is not int:
        return value
    if not 0 <= value < len(_ENUMS[kind]):
        raise ReadError(f"{value} is not the code of a supported {kind}", line=line)
    return _ENUMS[kind][value]
