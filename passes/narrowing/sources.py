"""Traces an operand back to the weight that it reads."""

from collections.abc import Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, substitute
from ..loops.index import Var
from ..loops.nodes import Map
from ..loops.program import Program
from ..step import Decline

_MOST_STEPS = 12
NO_WEIGHT = Decline("no operand is a weight")


class Sources:
    """For one function, before anything is hoisted or fused."""

    def __init__(self, program: Program) -> None:
        self._producers = program.producers()
        self._computed: set[Buffer] = set()
        for node in program.nodes:
            if all(map(self.is_known, node.reads)):
                self._computed.update(node.writes)

    def is_known(self, buffer: Buffer) -> bool:
        return buffer.is_constant or buffer in self._computed

    def is_constant(self, value: Expr) -> bool:
        """Whether it depends on weights and literals alone."""
        return all(self.is_known(found.buffer) for found in value.loads)

    def definition(self, value: Expr) -> Expr:
        """The first step back from `value` that is more than a copy or a conversion between floats."""
        while True:
            if value.op == "round_to":
                value = value.args[0]
                continue
            maker = self._producers.get(value.buffer) if value.op == "load" else None
            if not isinstance(maker, Map) or not maker.is_plain:
                return value
            value = substitute(maker.stores[0].value, dict(zip(maker.variables, value.indices, strict=True)))

    def expanded(self, value: Expr, size: int, past_bytes: bool = False) -> Expr:
        """`value`, with the elementwise work that makes its tensors of over half `size`, back to bytes."""
        for _ in range(_MOST_STEPS):
            steps: dict[Expr, Expr] = {}
            for read in value.loads:
                maker, is_large = self._producers.get(read.buffer), 2 * read.buffer.numel.example > size
                is_wide = past_bytes or dtypes.bits(read.dtype) > 8
                if isinstance(maker, Map) and maker.is_plain and is_large and is_wide:
                    places = dict(zip(maker.variables, read.indices, strict=True))
                    steps[read] = substitute(maker.stores[0].value, places)
            if not steps:
                break
            value = Rewriter(exprs=steps)(value)
        return value

    def name_of(self, buffer: Buffer) -> str:
        """Of the largest weight that a constant is made from."""
        while buffer.role != "weight" and buffer in self._producers and self._producers[buffer].reads:
            buffer = max(self._producers[buffer].reads, key=lambda each: each.numel.example)
        return buffer.name

    def weight(self, value: Expr) -> Expr | Decline:
        """The load from a weight of floats that `value` is."""
        read = self.definition(value)
        if read.op == "load" and read.buffer.role == "state":
            return Decline("calls update its weight")
        if not self.is_constant(value):
            return NO_WEIGHT
        if read.op != "load" or read.buffer.role != "weight" or not dtypes.is_float(read.dtype):
            return Decline("its weight is computed, and only one that is stored can be narrowed")
        if read.dtype != "f32":
            return Decline("it is in f64")
        return read


def strided(read: Expr, loops: Sequence[Var]) -> tuple[int, tuple[int, ...]] | None:
    """The offset and strides of a load over `loops`, if it is a plain view."""
    address = read.address
    strides = tuple((address.stride(loop) or address * 0).example for loop in loops)
    is_view = address.is_linear and address.variables <= set(loops) and min(strides) >= 0
    return (address.example, strides) if is_view else None
