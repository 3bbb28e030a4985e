"""`check --nonfinite`, and keeping nodes in f32."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fxkiln
from fxkiln._diagnose import nonfinite
from fxkiln._graph import stepping
from fxkiln._graph.ranges import samples
from fxkiln._runtime.sampling import random_inputs

LOWEST = torch.finfo(torch.float16).min
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


def first_node(function, *args):
    graph = fxkiln.capture(function, args)
    first = nonfinite.scan(graph, stepping.placeholder_values(graph, args, {})).first
    return first and first.origin.node


def scores(scale=1.0, dtype=torch.float16):
    return (torch.linspace(-40, 40, 16).reshape(4, 4) * scale).to(dtype)


def write_through_a_view(x):
    y = x.clone()
    y[0] *= 4000
    return y.sum()


DELIBERATE = {
    "a literal": (lambda x, m: x.masked_fill(m, -torch.inf).softmax(-1), CAUSAL),
    "a returned mask": (lambda x, m: (x.masked_fill(m, -torch.inf) * 0.5).log_softmax(-1), CAUSAL),
    "a mask as input": (
        lambda x, m: (x + m).softmax(-1),
        torch.zeros(4, 4).half().masked_fill(CAUSAL, -torch.inf),
    ),
    "a negated mask": (
        lambda x, m: (x - -m).softmax(-1),
        torch.zeros(4, 4).half().masked_fill(CAUSAL, -torch.inf),
    ),
    "the lowest number": (lambda x, m: x - 20 + m * LOWEST, CAUSAL.half()),
    "a large number, narrowed": (lambda x, m: (x + (m * -1e9).half()).softmax(-1), CAUSAL.float()),
    "the logarithm of a mask": (lambda x, m: (x + m.log()).softmax(-1), (~CAUSAL).half()),
    "a guarded logarithm": (lambda x, m: torch.where(x > 0, x.log(), m), CAUSAL.half()),
    "a masked row, cleaned": (
        lambda x, m: x.masked_fill(m, -torch.inf).softmax(-1).masked_fill(m, 0),
        CAUSAL | CAUSAL.T | torch.eye(4, dtype=torch.bool),
    ),
    "attention": (lambda x, m: F.scaled_dot_product_attention(x[None], x[None], x[None], m), ~CAUSAL),
    "only a shape": (lambda x, m: torch.ones_like(x * 60000) * m, CAUSAL),
}
FAULTS = {
    "an overflow that ends as zeros": ("pow_1", lambda x: x * (x * 10).pow(2).mean(-1, keepdim=True).rsqrt()),
    "an overflow downwards": ("mul", lambda x: x.abs() * -4000),
    "an overflow downwards that ends finite": ("mul", lambda x: 1 / (x.abs() * -4000)),
    "an overflow beside a mask": ("mul", lambda x: (x.masked_fill(CAUSAL, -torch.inf) * 4000).softmax(-1)),
    "a row that is all masked": ("softmax", lambda x: x.masked_fill(x < 0, -torch.inf).softmax(-1)),
    "a division by zero": ("div", lambda x: x / x.relu()),
    "the root of a negative number": ("sqrt", lambda x: x.float().sqrt().sum()),
    "a write through a view": ("mul_", write_through_a_view),
    "an update": ("mul_", lambda x: x.mul_(4000) is None),
}


@pytest.mark.parametrize("name", DELIBERATE)
def test_masks_are_not_reported(name):
    function, mask = DELIBERATE[name]
    assert first_node(function, scores(), mask) is None


@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_reported(name):
    node, function = FAULTS[name]
    x = scores()
    assert first_node(function, x) == node
    assert torch.equal(x, scores())


def test_ranges_and_the_value_in_f32_are_shown_and_the_advice_works(command, dump):
    dump(lambda x, w: ((x @ w).t().contiguous() * 2).sum(0) / 1024, scores(10), scores(10))
    found = command("check graph.txt --input=@inputs.npz --nonfinite --json", status=1).json["nonfinite"]
    assert (found["node"], found["overflow"]) == ("mm", True)
    assert [(each["low"], each["high"]) for each in found["operands"]] == [(-400, 400)] * 2
    assert found["widened"]["high"] == pytest.approx(float((scores(10).float() @ scores(10).float()).max()))
    assert found["keep_f32"] == ["mm", "mul", "sum_1"]

    partly = command("check graph.txt --input=@inputs.npz --nonfinite --keep-f32 mm", status=1).out
    assert "first non-finite node: mul" in partly
    assert "try: --keep-f32 mm,mul,sum_1" in partly
    for mode in ("--nonfinite", ""):
        assert "PASS" in command(f"check graph.txt --input=@inputs.npz {mode} --keep-f32 'm*,sum_1'").out
    assert "nearest names are sum_1" in command("check graph.txt --keep-f32 sum1", status=2).err


def test_a_kept_result_is_f32_and_an_update_keeps_its_dtype():
    def program(x, total):
        product = x @ x
        total += (product / 4096).sum(0)
        return product.t(), F.layer_norm(product, (4,)), x + 1

    x, total = scores(10), torch.zeros(4, dtype=torch.float16)
    module = fxkiln.compile(program, (x, total), keep_f32=["matmul"])
    want = program(x.float(), wide_total := torch.zeros(4))
    got = module(x, total)
    assert [each.dtype for each in got] == [torch.float32, torch.float16, torch.float16]
    for mine, theirs in zip((*got, total), (*want, wide_total), strict=True):
        torch.testing.assert_close(mine, theirs.to(mine.dtype), rtol=2e-3, atol=2e-3)


def first_in_plain_eager(text, values):
    """Executes each statement of the dump that the result depends on, with no help from fxkiln."""
    statements = re.findall(r"^ {8}(\w+) = ([^;\n]+)", text, re.MULTILINE)
    needed = set(re.search(r"return \[(.*)\]", text)[1].split(", "))
    for name, code in reversed(statements):
        needed |= set(re.findall(r"\w+", code)) if name in needed else set()
    scope = {"torch": torch, "device": lambda **_: "cpu", **values}
    for name, code in statements:
        if name in needed:
            scope[name] = eval(code, scope)
            if any(not tensor.isfinite().all() for tensor in stepping.tensors_in(scope[name])):
                return name


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [("tangents_1",), ("tangents_1", "permute_444")])
def test_the_dit_dump_overflows_where_eager_says_and_reduces_to_that_node(command, shared, scaled):
    path = shared / "dumps" / "dit_backward_repro.txt"
    graph = fxkiln.read(path)
    specs, made_up = graph.signature.inputs, random_inputs(graph.signature, samples(graph))
    values = {spec.name: stepping.shared_tensor(value) for spec, value in zip(specs, made_up, strict=True)}
    for _ in range(8):
        for name in scaled:
            values[name] = (values[name] * 256).clamp(-6e4, 6e4)
        if expected := first_in_plain_eager(path.read_text(), values):
            break
    np.savez("scaled.npz", **{name: values[name].numpy() for name in scaled})

    options = f"{path} --nonfinite --input=@scaled.npz --random-inputs --json"
    found = command(f"check {options}", status=1).json["nonfinite"]
    assert found["node"] == expected
    assert path.read_text().splitlines()[found["line"] - 1].lstrip().startswith(f"{expected} = ")
    reduced = command(f"reduce {options} -o small.txt").json
    assert reduced["operations"] == [expected]
    assert f"first non-finite node: {expected}" in command(reduced["command"], status=1).out
    small = runpy.run_path("small.txt")["Repro"]()
    results = small(*map(torch.from_numpy, np.load(Path("small.npz")).values()))
    assert not all(result.isfinite().all() for result in results)
