"""(x - mean(x)) * rsqrt(var(x) + eps) -> native_layer_norm(x). The weight and bias fuse as epilogues.

Other spellings of a norm need no rule: scheduling merges any reductions over the same rows.
"""

from iree.compiler.ir import Operation, Value

from .rewrite import Builder, Pass, rule
from .step import Decline
from .torch_ir import dtype, kept_axes, number, producer, shape, use_count


@rule("aten.mul.Tensor")
def layer_norm(mul: Operation, build: Builder) -> Value | Decline | None:
    sub, rsqrt = producer(mul.operands[0], "aten.sub.Tensor"), producer(mul.operands[1], "aten.rsqrt")
    add = None if rsqrt is None else producer(rsqrt.operands[0], "aten.add.Tensor", "aten.add.Scalar")
    moments = None if add is None else producer(add.operands[0], "aten.var_mean.correction")
    if sub is None or rsqrt is None or add is None or moments is None:
        return None
    (x, mean, alpha), eps = sub.operands, number(add.operands[1])
    if [add.operands[0], mean] != list(moments.results) or moments.operands[0] != x or eps is None:
        return None
    if number(alpha) != 1 or number(add.operands[2]) != 1 or dtype(x) != dtype(mul.result):
        return None

    sizes, axes = shape(x), kept_axes(moments, keepdim=3)
    if number(moments.operands[2]) != 0:
        return Decline("the variance is corrected for bias")
    if not axes or axes != list(range(len(sizes)))[-len(axes) :]:
        return Decline("the statistics are not over the last axes")
    normalized = [size for size in sizes[axes[0] :] if isinstance(size, int)]
    if len(normalized) != len(axes):
        return Decline("the statistics are over a dynamic size")
    if any(use_count(value) > 1 for value in (*moments.results, add.result, rsqrt.result, sub.result)):
        return Decline("an intermediate has another user and would be computed twice")

    results = [(sizes, dtype(x)), *[(shape(mean), dtype(mean))] * 2]
    return build.many("aten.native_layer_norm", [x, normalized, None, None, float(eps)], results)[0]


PASS = Pass("fuse-layer-norm", rules=[layer_norm], fuses=True)
