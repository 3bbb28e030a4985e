"""What is proved of a random mask holds at every row and key."""

import operator
import random

import numpy as np
import pytest

from fxkiln.passes.loops.buffer import Buffer
from fxkiln.passes.loops.expr import cast, const, index_value, load, select, slot
from fxkiln.passes.loops.index import Var, as_index
from fxkiln.passes.loops.nodes import Attention
from fxkiln.passes.schedule.visibility import visibility

ROW, KEY = Var("m", 9), Var("k", 23)
DATA = Buffer((as_index(9),), "i64", "input")
OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "xor", "neg")},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max, "abs": abs},
    "div": lambda a, b: int(a / b),
    "select": lambda test, yes, no: yes if test else no,
    "cast": lambda value: value,
}


def evaluated(expr, place, data):
    indices = [index.replace(place.get).static for index in expr.indices]
    match expr.op:
        case "const":
            return expr.detail
        case "slot":
            return 0.5
        case "index" | "nonneg" | "load":
            return (
                data[indices[0]]
                if expr.op == "load"
                else indices[0]
                if expr.op == "index"
                else indices[0] >= 0
            )
    return OPERATIONS[expr.op](*(evaluated(arg, place, data) for arg in expr.args))


def comparison(pick):
    key = index_value(pick.choice([KEY.index, KEY.index * 3, (KEY.index + 1) // 4, 20 - KEY.index]))
    row = index_value(
        pick.choice([ROW.index, ROW.index // 2, ROW.index % 3, ROW.index * 2]) + pick.randint(-3, 9)
    )
    form = pick.choice(["plain", "data", "float", "distance"])
    if form == "data":
        row += load(DATA, [ROW.index])
    elif form == "float":
        key, row = cast(key, "f32"), cast(row, "f32")
    elif form == "distance":
        key, row = abs(key - row), const(pick.randint(0, 6), "i64")
    compare = pick.choice(
        [operator.lt, operator.le, operator.gt, operator.ge, type(key).equals, type(key).differs]
    )
    return compare(key, row)


def mask(pick, depth=2):
    if depth == 0 or pick.random() < 0.3:
        return comparison(pick)
    joined = pick.choice([operator.and_, operator.and_, operator.or_])(
        mask(pick, depth - 1), mask(pick, depth - 1)
    )
    return ~joined if pick.random() < 0.2 else joined


@pytest.mark.parametrize("seed", range(3))
def test_hidden_keys_are_hidden_and_clear_keys_are_clear(seed):
    pick, dot, one, proved = random.Random(seed), slot("dot", "f32"), const(1, "f32"), 0
    for _ in range(15):
        test, data = mask(pick), [pick.randint(-12, 12) for _ in range(9)]
        score = pick.choice([select(test, dot * 2, -np.inf), dot + select(test, const(0, "f32"), -np.inf)])
        loops = Var("b", 1), ROW, Var("n", 4)
        found = visibility(Attention(*loops, "f32", [], KEY, Var("d", 4), one, one, one, score, one, True))
        proved += found is not None
        for row in range(9) if found else ():
            bounds = found.seen.first, found.seen.end, found.clear.first, found.clear.end
            first, end, clear_first, clear_end = (
                evaluated(each, {ROW: as_index(row)}, data) for each in bounds
            )
            for key in range(23):
                place = {ROW: as_index(row), KEY: as_index(key)}
                want = evaluated(score, place, data)
                assert first <= key < end or want == -np.inf
                assert not clear_first <= key < clear_end or want == evaluated(found.clear_score, place, data)
    assert proved >= 10
