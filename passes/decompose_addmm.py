"""addmm(bias, x, w) -> mm(x, w) * alpha + bias * beta, which scheduling fuses as an epilogue.

The product of half-precision operands stays in f32 until the sum is rounded, once.
"""

from iree.compiler.ir import Operation, Value

from .._base.dtypes import TABLE
from .loops import dtypes
from .rewrite import Builder, Pass, rule
from .torch_ir import constant, dtype


@rule("aten.addmm")
def addmm(op: Operation, build: Builder) -> Value:
    bias, x, w, beta, alpha = op.operands
    result, element = op.result, dtype(op.result)
    wide = dtypes.computed(element)
    if wide == element:
        value = build("aten.mm", x, w, like=result)
    else:
        value = build("aten.mm.dtype", x, w, TABLE[wide].scalar_type, like=result, element=wide)
    if constant(alpha) != 1:
        value = build("aten.mul.Scalar", value, alpha, like=value)
    # With a beta of zero, eager ignores even a NaN in the bias.
    if constant(beta) != 0:
        value = build("aten.add.Tensor", value, bias, beta, like=value)
    if wide == element:
        return value
    return build("prims.convert_element_type", value, TABLE[element].scalar_type, like=result)


PASS = Pass("decompose-addmm", rules=[addmm], optional=False)
