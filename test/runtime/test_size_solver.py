"""Solving symbols from the sizes of a call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fxkiln
from fxkiln._base import sizes
from fxkiln._base.signature import Signature, Symbol, Tree


def signature(*symbols, constraints=()):
    return Signature((), (), Tree(), Tree(), symbols=symbols, constraints=constraints)


@given(st.data())
def test_linear_sizes_are_solved_in_any_order_and_any_other_size_is_refused(data):
    values = {name: data.draw(st.integers(1, 50)) for name in ("s0", "s1")}
    slope, offset = data.draw(st.integers(1, 9)), data.draw(st.integers(-3, 9))
    expressions = data.draw(st.permutations([f"{slope}*s0 + {offset}", "s1", "s0*s1", "(s0 + s1) // 2"]))
    facts = [(f"x{n}", size, eval(size, {}, values)) for n, size in enumerate(expressions)]
    assert sizes.solve(signature(Symbol("s0"), Symbol("s1")), facts) == values

    facts = [(place, size, actual + (size == "s0*s1")) for place, size, actual in facts]
    with pytest.raises(fxkiln.CallError):
        sizes.solve(signature(Symbol("s0"), Symbol("s1")), facts)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ([("x", "s0", 4), ("y", "s0", 6)], r"y is 6 but must be s0 = 4, as s0 = 4 \(x\)"),
        ([("x", "2*s0", 7)], r"x is 7, which is not of the form 2\*s0"),
        ([("x", "s0", 0)], "must be at least 2"),
        ([("x", "s0", 10)], "must be at most 8"),
        ([("x", "s0", 5)], "the module needs s0 % 2 == 0, but s0 = 5"),
        ([("x", "s0", 4), ("n", 3, 5)], "n is 5 but must be 3"),
    ],
)
def test_a_refusal_says_which_size_is_wrong(facts, message):
    with pytest.raises(fxkiln.CallError, match=message):
        sizes.solve(signature(Symbol("s0", 2, 8), constraints=("s0 % 2 == 0",)), facts)


@pytest.mark.parametrize("expression", ["s0.real", "[s0]", "lambda: 1", "s0 +"])
def test_only_arithmetic_is_evaluated(expression):
    with pytest.raises(fxkiln.LoadError, match="not a size expression"):
        sizes.evaluate(expression, {"s0": 1})
