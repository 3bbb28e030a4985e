"""A size that is scaled by any real number is computed in integers, to the result of f64."""

import random

import pytest

from fxkiln._base.sizes import evaluate
from fxkiln.passes.loops.index import Symbol, as_index
from fxkiln.passes.lowering.sizes import parse_size


@pytest.mark.parametrize(
    "form", ["trunc({}*float(n))", "ceil({}*float(n + 1))", "floor(float(n) / {})", "round({}*float(n))"]
)
@pytest.mark.parametrize("factor", [0.5, 0.8, 0.7, 0.35, 1.1, 2.05, 1 / 3, 1 / 49, 1 / 300, 2**-0.5])
def test_scaled_sizes(form, factor):
    text, draw = form.format(factor), random.Random(0)
    size = parse_size(text, {"n": Symbol("n")})
    multiples = [
        step * draw.randrange(1, 2 ** draw.randint(1, 15)) for step in (77, 49, 300) for _ in range(9)
    ]
    for n in (1, 5, 15, 45, 49, 85, 90, 99, 100, 170, 180, *multiples):
        got = size.replace(lambda atom, n=n: as_index(n) if isinstance(atom, Symbol) else None)
        assert got.static == evaluate(text, {"n": n}), n
