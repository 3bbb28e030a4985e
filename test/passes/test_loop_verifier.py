"""Each rule of the verifier, broken in turn."""

from dataclasses import replace
from pathlib import Path

import pytest
from iree.compiler import ir
from round_trip import resumed

import fxkiln
from fxkiln.passes.loops.buffer import Buffer
from fxkiln.passes.loops.expr import apply, load
from fxkiln.passes.loops.index import Symbol, Var
from fxkiln.passes.loops.node_rules import Violation
from fxkiln.passes.loops.verifier import verify

VALID = """def main(x: f32[4, 8], at: i64[4]):
    w = weight(f32[8, 8])
    scale = literal(f32[2], data=[1.5, 2.5])
    packed = derived(f32[8, 8], order=[1, 0])
    with Map([i < 8, j < 8], at_load=True):
        packed[i, j] = w[i, j] * scale[1]
    sums = temporary(f32[4, 8])
    with Contraction(b < 1, m < 4, n < 8, dtype="f32", k=[k < 8]):
        lhs = x[m, k]
        rhs = packed[k, n]
        sums[m, n] = result
    total = local(f32[4])
    y = output(f32[4, 8])
    with Rows(row < 4, col < 8):
        with Stage(per_column=False, reduction="add"):
            total[row] = sums[row, col]
        with Stage(per_column=True):
            y[row, col] = sums[row, col] / total[row]
    most = temporary(f32[4])
    with Reduce([i < 4], [r < 8], reduction="max"):
        most[i] = y[i, r]
    with Check([i < 4], message="negative"):
        holds = at[i] >= 0
    spread = temporary(f32[4], overwrites=most)
    with Scatter([i < 4], combine="add", independent=[]):
        spread[lookup(at[i], 4)] = x[i, 0]
    heads = temporary(f32[4, 8])
    with Attention(b < 1, m < 4, n < 8, dtype="f32", key=k < 4, depth=d < 8, safe=False):
        queries = x[m, d]
        keys = y[k, d]
        values = y[k, n]
        score = dot + spread[k]
        weight = f32(1.0)
        heads[m, n] = -result
    new = temporary(f32[4, 8])
    with Scan([i < 4, j < 8], axis=j, reduction="add"):
        new[i, j] = heads[i, j]
    update(x, new)
    return y
"""


@pytest.fixture(autouse=True)
def context():
    with ir.Context(), ir.Location.unknown():
        yield


@pytest.mark.parametrize(
    ("old", "new", "line", "reason"),
    [
        # Loops, and who may see them.
        ("lhs = x[m, k]", "lhs = x[m, n]", 9, "n is not defined here"),
        ("rhs = packed[k, n]", "rhs = packed[m, n]", 10, "m is not defined here"),
        ("sums[m, n] = result", "sums[m, n] = result + x[m, k]", 11, "k is not defined here"),
        ("sums[m, n] = result", "sums[m, n] = dot", 11, "dot is not defined"),
        ("lhs = x[m, k]", "lhs = result", 9, "result is not defined here"),
        ("keys = y[k, d]", "keys = y[m, d]", 30, "m is not defined here"),
        ("= -result", "= dot", 34, "dot is not defined here"),
        ('False, reduction="add"', "False", 16, "col is not defined here"),
        ("most[i] = y", "most[r // 2] = y", 21, "depends on a loop that it reduces"),
        (
            'm < 4, n < 8, dtype="f32", k=[k < 8]',
            'm < 4, n < 8, dtype="f32", k=[k < 8, k]',
            8,
            "two loops are both k",
        ),
        ("axis=j", "axis=l < 8", 36, "the axis is not one of the loops"),
        ("independent=[]", "independent=[j < 4]", 25, "an independent loop is not one of the loops"),
        # What a node is made of.
        ('reduction="max"', 'reduction="mean"', 20, "'mean' is not a reduction"),
        ('combine="add"', 'combine="sub"', 25, "'sub' is not a reduction"),
        ('False, reduction="add"', 'True, reduction="add"', 14, "cannot be per column"),
        ('dtype="f32", k=', 'dtype="i32", k=', 8, "summed in f32 or f64"),
        ('dtype="f32", k=', 'dtype="f32", operand_dtype="f8", k=', 8, "no element type 'f8'"),
        ("packed[i, j] = w[i, j] * scale[1]", "pass", 5, "stores nothing"),
        # Types and bounds.
        ("most[i] = y[i, r]", "most[i] = at[i]", 21, "expected a value of type f32, not i64"),
        ("holds = at[i] >= 0", "holds = at[i]", 23, "expected a value of type bool"),
        ("lhs = x[m, k]", "lhs = f64(x[m, k])", 9, "expected a value of type f32, not f64"),
        ("y[i, r]", "y[i, r + 1]", 21, "an index from 1 to 8 leaves axis 1 of y"),
        ("most[i] =", "most[i - 1] =", 21, "an index from -1 to 2 leaves axis 0 of most"),
        # The order of reads and writes.
        ("sums[row, col] / total[row]", "y[row, col]", 18, "y is read before it is written"),
        ("/ total[row]", "/ total[3 - row]", 18, "reads another element of total"),
        ("total[row] = sums[row, col]", "total[row] = y[row, col]", 16, "y is read before it is written"),
        ("new[i, j] = heads[i, j]", "new[i, j] = new[i, j]", 36, "new is read before it is written"),
        ("heads[m, n] = -result", "sums[m, n] = -result", 28, "sums has two writers"),
        ("heads[m, n] = -result", "w[m, n] = -result", 28, "w cannot be written"),
        ("dot + spread[k]", "dot + most[k]", 28, "most is read after spread overwrote it"),
        ("dot + spread[k]", "dot + total[k]", 28, "total is local"),
        (
            "    update(x, new)",
            "    blank = temporary(f32[4, 8])\n    update(x, blank)",
            38,
            "blank is read before",
        ),
        # What runs at load.
        ("w[i, j] * scale[1]", "x[0, j]", 5, "reads x, which is no constant"),
        (", at_load=True", "", 5, "packed must be derived if, and only if"),
        ("packed = derived", "packed = temporary", 5, "packed must be derived if, and only if"),
        # Buffers.
        ("order=[1, 0]", "order=[1, 1]", 4, "does not name each axis once"),
        ("output(f32[4, 8])", "output(f32[4, 8], order=[1, 0])", 13, "must be row-major"),
        ("w = weight", "w = input", 2, "is an input, but no parameter"),
        ("[1.5, 2.5]", "[1.5]", 3, "has 4 bytes of data"),
        ("w = weight(f32[8, 8])", "s = size(); w = weight(f32[8, s])", 2, "its size cannot be dynamic"),
        ("overwrites=most", "overwrites=sums", 24, "has another size"),
        (
            "heads = temporary(f32[4, 8])",
            "u = weight(f32[32]); heads = temporary(f32[4, 8], overwrites=u)",
            27,
            "does not update",
        ),
        # Results and updates.
        ("return y", "return heads", 27, "must be an output"),
        ("return y", "return reshape(y, [5])", 13, "must be an output of that size"),
        ("update(x, new)", "update(w, new)", 2, "must be an input or state"),
        ("update(x, new)", "update(at, new)", 35, "new cannot be the new value of at"),
    ],
)
def test_text_that_breaks_a_rule(old, new, line, reason):
    assert VALID.count(old) == 1
    with pytest.raises(fxkiln.ReadError, match=reason) as caught:
        resumed(VALID.replace(old, new))
    assert caught.value.line == line


def test_the_members_of_a_group_cannot_read_each_other():
    text = """def main(x: f32[4]):
    y = output(f32[4])
    z = output(f32[4])
    with Group():
        with Map([i < 4]):
            y[i] = x[i]
        with Map([i < 4]):
            z[i] = SOURCE[i]
    return y, z"""
    resumed(text.replace("SOURCE", "x"))
    with pytest.raises(fxkiln.ReadError, match=":7: y is read before it is written"):
        resumed(text.replace("SOURCE", "y"))


def with_value(node, value):
    node.store = replace(node.store, value=value)


def mistyped(value):
    wrong = apply("sqrt", value + 12345.0)
    wrong.op = "shl"
    return wrong


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda nodes: nodes.reverse(), "is read before it is written"),
        (lambda nodes: setattr(nodes[3], "reduced", (Var("other", 8),)), "r is not defined here"),
        (lambda nodes: setattr(nodes[3], "reduced", (Var("r", Symbol("s").index),)), "extent is not made of"),
        (lambda nodes: setattr(nodes[1], "k", ()), "needs a loop to sum over"),
        (lambda nodes: with_value(nodes[3], load(nodes[3].reads[0], ())), "y has rank 2, not 0"),
        (
            lambda nodes: setattr(nodes[3], "store", replace(nodes[3].store, indices=())),
            "most has rank 1, not 0",
        ),
        (lambda nodes: with_value(nodes[3], mistyped(nodes[3].store.value)), "shl takes 2 operands"),
        (
            lambda nodes: with_value(
                nodes[3], load(Buffer((Symbol("s").index,), "f32"), nodes[3].store.indices)
            ),
            "shape or an argument is not made of",
        ),
    ],
)
def test_a_program_that_no_text_could_describe(damage, reason):
    (program,) = resumed(VALID).code
    verify(program, sound := {})
    damage(program.nodes)
    with pytest.raises(Violation, match=reason):
        verify(program, sound)


BREAKS_A_PASS = """
from dataclasses import replace
from fxkiln.passes.schedule import choose_layouts

choose_layouts.PASS = replace(choose_layouts.PASS, run=lambda program, backend, log: program.nodes.reverse())
"""


def test_the_worker_verifies_after_every_pass_in_the_tests(run_python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BREAKS_A_PASS)
    code = """
        import os, sys, fxkiln
        from fxkiln._compiler import driver
        from fxkiln.pipelines import Options, parse_target
        os.environ["PYTHONPATH"] = os.pathsep.join([sys.argv[1], os.environ.get("PYTHONPATH", "")])
        try:
            driver.lower(open(sys.argv[2], "rb").read(), parse_target("cpu"), Options(), cached=False)
        except fxkiln.CompileError as error:
            print(error)
    """
    said = run_python(
        code, tmp_path, Path(__file__).with_name("generate_kernels.mlir"), env={"TMPDIR": str(tmp_path)}
    )
    assert "choose-layouts left @linear invalid" in said and "pass: choose-layouts" in said
