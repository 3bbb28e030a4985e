"""Size expressions: every layer reads one grammar, and symbols are solved from the sizes of a call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fxkiln
from fxkiln._base import sizes
from fxkiln._base.signature import Signature, Symbol, Tree
from fxkiln._decompose.symbols import Sizes
from fxkiln._sources.dumps.sizes import parse_size as read_size
from fxkiln.passes.loops import index
from fxkiln.passes.lowering.sizes import parse_size as lower_size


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


@pytest.mark.parametrize(
    "expression", ["s0.real", "[s0]", "lambda: 1", "s0 +", "'a' * s0", "open(s0)", "s0 << 9", "-" * 9999]
)
def test_only_arithmetic_is_evaluated(expression):
    with pytest.raises(fxkiln.LoadError, match="not a size expression"):
        sizes.evaluate(expression, {"s0": 1})


@pytest.mark.parametrize("size", ["min(s0, 2048)", "s0 % 4096", "s0 // 1", "s0*s0", "s0*(s0 - 1)", "s0**2"])
def test_a_size_that_only_looks_linear_solves_nothing(size):
    assert sizes.solve_partly([("x", size, 4)]) == ({}, {})


def test_a_size_whose_other_factor_is_zero_leaves_its_symbol_to_the_next():
    facts = [("x", "s0", 0), ("y", "s0*s1", 0), ("z", "2*s1", 6)]
    assert sizes.solve_partly(facts) == ({"s0": 0, "s1": 3}, {"s0": "x", "s1": "z"})


FORMS = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "min({}, {})",
    "max({}, {})",
    "({} // 3)",
    "({} % 5)",
    "(-{})",
]
EXPRESSIONS = st.recursive(
    st.sampled_from(["s0", "s1", "1", "2", "7"]),
    lambda terms: st.builds(str.format, st.sampled_from(FORMS), terms, terms),
    max_leaves=6,
)


@given(EXPRESSIONS, st.integers(1, 40), st.integers(1, 40))
def test_calls_dumps_traces_and_kernels_give_a_size_one_value(text, s0, s1):
    values = {"s0": s0, "s1": s1}
    want = eval(text, {}, values)
    assert sizes.evaluate(text, values) == want
    assert sizes.evaluate(read_size(text), values) == want
    trace = Sizes([Symbol(name) for name in values], values)
    traced = trace.parse(text)
    assert (traced if isinstance(traced, int) else traced.node.hint) == want
    symbols = {name: index.Symbol(name, 1, value) for name, value in values.items()}
    assert lower_size(text, symbols).example == want


def test_a_trace_assumes_a_whole_constraint_and_not_the_half_that_its_example_meets():
    trace = Sizes([Symbol("s0")], {"s0": 8})
    assert trace.parse("s0 == 1 or not s0 % 4 != 0")
    holds = [s0 for s0 in range(1, 10) if all(sizes.evaluate(c, {"s0": s0}) for c in trace.constraints())]
    assert holds == [1, 4, 8]
