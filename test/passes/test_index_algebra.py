"""Simplifying an index never changes its value."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from fxkiln.passes.loops.domain import split_loops
from fxkiln.passes.loops.index import Symbol, Var, as_index, maximum, minimum, nonnegative, recombine

SIZE = Symbol("s", 1)
VARIABLES = (Var("i", 12), Var("j", 4), Var("k", SIZE.index))
LEAVES = st.sampled_from([*VARIABLES, SIZE]) | st.integers(-6, 12)
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, SIZE, (operator.mul, SIZE, 4)])
TREES = st.recursive(
    LEAVES,
    lambda trees: (
        st.tuples(st.sampled_from([operator.add, operator.sub, min, max]), trees, trees)
        | st.tuples(st.sampled_from([operator.mul, operator.floordiv, operator.mod]), trees, DIVISORS)
    ),
    max_leaves=7,
)


def build(tree):
    if isinstance(tree, tuple):
        function = {min: minimum, max: maximum}.get(tree[0], tree[0])
        return recombine(function(build(tree[1]), build(tree[2])))
    return as_index(tree) if isinstance(tree, int) else tree.index


def evaluate(tree, point):
    if isinstance(tree, tuple):
        return tree[0](evaluate(tree[1], point), evaluate(tree[2], point))
    return tree if isinstance(tree, int) else point[tree]


def value_at(index, point):
    return index.replace(lambda atom: as_index(point[atom])).static


@settings(max_examples=150)
@given(TREES, st.integers(1, 5), st.randoms(use_true_random=False))
def test_a_simplified_index_has_the_same_value_and_sound_bounds(tree, size, random):
    index = build(tree)
    for _ in range(6):
        point = {SIZE: size} | {v: random.randrange(v.extent.static or size) for v in VARIABLES}
        want = evaluate(tree, point)
        assert value_at(index, point) == want
        assert want >= 0 or not nonnegative(index)
        if index.bounds is not None:
            assert value_at(index.bounds[0], point) <= want <= value_at(index.bounds[1], point)


@given(st.sampled_from([2, 3, 4, 6]), st.sampled_from([2, 3, 5]))
def test_split_loops_visit_the_same_elements_without_dividing(inner, middle):
    loop = Var("i", inner * middle * 2)
    address = loop.index % inner * 100 + loop.index // inner % middle * 10 + loop.index // (inner * middle)
    loops, substitution = split_loops([loop], [address])
    points = itertools.product(*(range(each.extent.static) for each in loops))
    visited = [value_at(substitution[loop], dict(zip(loops, point, strict=True))) for point in points]
    assert visited == list(range(loop.extent.static))
    assert set(address.replace(substitution.get).atoms) == set(loops)
