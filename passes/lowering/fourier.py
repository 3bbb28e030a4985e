"""Fourier transforms of the lines that fit in a cache."""

from ..loops.buffer import Buffer
from ..loops.domain import indices_of, order_loops, variables_for
from ..loops.expr import substitute
from ..loops.fourier import Fourier
from ..loops.index import Var, as_index, product
from ..loops.nodes import Store
from .builder import LoopBuilder, Rule, Tensor, Unsupported


def _fourier(b: LoopBuilder, x: Tensor, length: int, is_inverse: bool, real: str) -> Tensor:
    if product(b.shape) == 0:
        return b.view(x.at)
    lines, along, axis = variables_for(x.shape[:-1]), Var("along", x.shape[-1]), Var("axis", b.shape[-1])
    signal, parts = x.at(indices_of((*lines, along))), 1 if real == "output" else 2
    # Laid out as its source is, a transform along an outer axis needs no transposing on either side.
    by_number = substitute(signal, {along: along.index * (1 if real == "input" else 2)})
    order = order_loops([*lines, along], [found.address for found in by_number.loads[:1]])
    shape = [axis.extent // parts if loop == along else loop.extent for loop in order]
    places = [axis.index // parts if loop == along else loop.index for loop in order]
    store = Store(Buffer((*shape, as_index(parts)), b.dtype), (*places, axis.index % parts), signal)
    node = Fourier(lines, along, axis, store, length, is_inverse=is_inverse, real=real)
    if problem := node.problem():
        raise Unsupported(problem)
    b.add(node)
    return b.view(lambda i: substitute(store.target, dict(zip((*lines, axis), i, strict=True))))


RULES: dict[str, Rule] = {"fxkiln.fourier": _fourier}
