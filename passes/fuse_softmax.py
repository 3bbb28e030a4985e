"""exp(x - amax(x)) / sum(exp(x - amax(x))) -> softmax(x), which attention is then found around.

Intermediates of a half type are no longer rounded.
"""

from iree.compiler.ir import Operation, Value

from .loops import dtypes
from .rewrite import Builder, Pass, rule
from .step import Decline
from .torch_ir import dtype, kept_axes, number, producer, use_count


@rule("aten.div.Tensor")
def softmax(div: Operation, build: Builder) -> Value | Decline | None:
    powers, total = div.operands
    exp, summed = producer(powers, "aten.exp"), producer(total, "aten.sum.dim_IntList")
    if exp is None or summed is None or summed.operands[0] != powers:
        return None
    sub = producer(exp.operands[0], "aten.sub.Tensor")
    if sub is None or number(sub.operands[2]) != 1:
        return None
    x, largest, _ = sub.operands
    amax = producer(largest, "aten.amax")
    if (
        amax is None
        or amax.operands[0] != x
        or not dtypes.is_float(dtype(x))
        or dtype(x) != dtype(div.result)
    ):
        return None

    axes = kept_axes(summed)
    if axes is None or len(axes) != 1 or axes != kept_axes(amax):
        return Decline("the maximum and the sum are not over one and the same axis")
    if use_count(powers) > 2 or any(use_count(value) > 1 for value in (total, largest, sub.result)):
        return Decline("an intermediate has another user and would be computed twice")

    return build("aten._softmax", x, axes[0], False, like=div.result)


PASS = Pass("fuse-softmax", rules=[softmax], fuses=True)
