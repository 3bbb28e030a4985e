"""Refuses a module that kernels cannot be generated for, naming every operation at fault."""

from iree.compiler import ir

from .._base.errors import UnsupportedOp, UnsupportedOpError
from . import torch_ir
from .loops import dtypes
from .lowering.function import RULES, STRUCTURAL
from .rewrite import Pass


def _problem(op: ir.Operation) -> str | None:
    name = torch_ir.op_name(op)
    if name not in RULES and name not in STRUCTURAL and not name.startswith("constant."):
        return ""
    for result in op.results if name in RULES else ():
        if torch_ir.dtype(result) not in dtypes.SIZES:
            return f"its result is a {result.type}"
        if None in torch_ir.shape(result):
            return "a dynamic size has no symbolic expression"
    return None


def _check(module: ir.Module) -> None:
    found = [
        UnsupportedOp(torch_ir.op_name(op), torch_ir.source_op(op).location, problem)
        for function in torch_ir.functions(module)
        for op in torch_ir.body(function)
        if (problem := _problem(op)) is not None
    ]
    if found:
        raise UnsupportedOpError(found)


PASS = Pass("check-backend-contract", check=_check, optional=False)
