"""Finds what would turn a tiny error around an exact zero into a large one.

Winograd's transforms leave noise of either sign where a convolution is exactly zero or a whole number. A
square root makes that a NaN, and a comparison makes it another answer.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum

from ...loops import dtypes
from ...loops.buffer import Buffer
from ...loops.expr import Expr, walk
from ...loops.nodes import Attention, Node, Product, Softmax

_SINGULAR_AT_ZERO = frozenset({"sqrt", "log", "log2", "log10", "pow", "atan2"})
_STEPWISE = frozenset({"floor", "ceil", "trunc", "fmod", "bitcast"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
_NOT_ZERO_AT_ZERO = frozenset({"exp", "exp2", "exp_nonpositive", "sigmoid", "cos", "cosh", "acos", "erfc"})


class _Noise(IntEnum):
    NONE = 0
    AROUND_A_CONSTANT = 1
    AROUND_ZERO = 2


class _Seen(Exception):
    pass


class NoiseReaders:
    """Follows noise through `nodes`, which are in the order that they run."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._reads = {node: node.reads for node in nodes}
        # The noise of many sources reaches one node in the same way.
        self._outcomes: dict[tuple[Node, tuple[_Noise | None, ...]], dict[Buffer, _Noise]] = {}

    def can_see(self, source: Node) -> bool:
        """Whether a later node can see noise in what `source` writes."""
        noisy = dict.fromkeys(source.writes, _Noise.AROUND_ZERO)
        try:
            for node, reads in self._reads.items():
                if noisy.keys().isdisjoint(reads):
                    continue
                case = node, tuple(map(noisy.get, reads))
                if case not in self._outcomes:
                    self._outcomes[case] = _spread(node, noisy)
                noisy |= self._outcomes[case]
        except _Seen:
            return True
        return False


def _spread(node: Node, noisy: Mapping[Buffer, _Noise]) -> dict[Buffer, _Noise]:
    done: dict[Expr, _Noise] = {}
    factors = node.operands if isinstance(node, Product) else []
    if isinstance(node, Attention):  # Its score is made from a slot itself.
        factors = [e for e in factors if not any(dot.slot in walk([e]) for dot in node.dots)]

    def noise(expr: Expr) -> _Noise:
        if expr not in done:
            done[expr] = compute(expr)
        return done[expr]

    def compute(expr: Expr) -> _Noise:
        if expr.op == "load":
            return noisy.get(expr.buffer, _Noise.NONE)
        if expr.op == "slot":
            return max(map(noise, factors), default=_Noise.NONE)
        args = expr.args[1:] if _is_continuous_choice(expr) else expr.args
        levels = [noise(arg) for arg in args]
        worst = max(levels, default=_Noise.NONE)
        if worst and _sees(expr, levels):
            raise _Seen
        return _after(expr, worst) if worst and dtypes.is_float(expr.dtype) else _Noise.NONE

    for expr in node.operands:
        noise(expr)
    ceiling = _Noise.AROUND_A_CONSTANT if isinstance(node, Softmax) else _Noise.AROUND_ZERO
    levels = {store.buffer: min(noise(store.value), ceiling) for store in node.all_stores}
    return {buffer: level for buffer, level in levels.items() if level}


def _is_continuous_choice(expr: Expr) -> bool:
    """A maximum, a clamp or a leaky ReLU: it picks one of the two values that it compares."""
    if expr.op != "select":
        return False
    test = expr.args[0].args[0] if expr.args[0].op == "or" else expr.args[0]
    return test.op in ("lt", "le") and any(side in expr.args[1:] and side.op != "const" for side in test.args)


def _sees(expr: Expr, levels: Sequence[_Noise]) -> bool:
    if expr.op in _COMPARISONS:
        return not all(levels)  # Between two noisy values, as in an argmax, a tie may fall either way.
    if expr.op in _STEPWISE or (expr.op == "cast" and not dtypes.is_float(expr.dtype)):
        return True
    singular = levels[1:] if expr.op == "div" else levels if expr.op in _SINGULAR_AT_ZERO else []
    return _Noise.AROUND_ZERO in singular


def _after(expr: Expr, noise: _Noise) -> _Noise:
    if expr.op == "sub" and expr.args[1].loads and expr.args[1].variables < expr.args[0].variables:
        return _Noise.NONE  # After a normalisation subtracts its mean, no value is special.
    is_shifted = expr.op in ("add", "sub") and any(arg.op == "const" for arg in expr.args)
    return _Noise.AROUND_A_CONSTANT if is_shifted or expr.op in _NOT_ZERO_AT_ZERO else noise
