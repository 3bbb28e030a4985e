"""addmm(bias, x, w) -> mm(x, w) * alpha + bias * beta, which scheduling fuses as an epilogue.
Likewise baddbmm.

The product of half-precision operands stays in f32 until the sum is rounded, once.
"""

from iree.compiler.ir import Operation, Value

from .._base.dtypes import TABLE
from .loops import dtypes
from .rewrite import Builder, Pass, rule
from .torch_ir import constant, dtype


@rule("aten.addmm", "aten.baddbmm")
def addmm(op: Operation, build: Builder) -> Value:
    bias, x, w, beta, alpha = op.operands
    result, element = op.result, dtype(op.result)
    wide = dtypes.computed(element)
    product = "aten.bmm" if op.name.endswith("baddbmm") else "aten.mm"
    if wide == element:
        value = build(product, x, w, like=result)
    else:
        value = build(f"{product}.dtype", x, w, TABLE[wide].scalar_type, like=result, element=wide)
    if constant(alpha) != 1:
        value = build("aten.mul.Scalar", value, alpha, like=value)
    # With a beta of zero, eager ignores even a NaN in the bias.
    if constant(beta) != 0:
        value = build("aten.add.Tensor", value, bias, beta, like=value)
    if wide == element:
        return value
    return build("prims.convert_element_type", value, TABLE[element].scalar_type, like=result)


PASS = Pass("decompose-addmm", rules=[addmm], optional=False)
