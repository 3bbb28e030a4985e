"""With dynamic=True, Dynamo passes a module's floats as tensors. They stay arguments of the module."""

import pytest
import torch
import torch.nn.functional as F
from dump_printers import dynamo
from torch import nn

import fxkiln
from fxkiln._diagnose.against_eager import EagerCheck
from fxkiln._sources.dumps import read_text

ATTENTION = "x, x, x, 4, 2, w.repeat(3, 1), None, None, None, False, a, w, None"
CALLS = [
    "F.layer_norm(x, (4,), v, v, a)",
    "F.layer_norm(x, (4, 4), eps = a)",
    "F.rms_norm(x, (4,), v, a)",
    "torch.rms_norm(x, (4,), None, a)",
    "F.group_norm(x, 2, v, v, a)",
    "F.batch_norm(x, v, v + 1, v, v, False, b, a)",
    "F.batch_norm(x, v, w[0], None, None, True, b, a)",
    "F.instance_norm(x, None, None, v, v, True, b, a)",
    "F.instance_norm(x, v, w[0], None, None, True, b, a)",
    "F.instance_norm(x, v, w[0], None, None, False, b, a)",
    "F.local_response_norm(x, 2, a, b, b)",
    "F.normalize(x, 2.0, 1, b * 4)",
    "F.cosine_similarity(x, w, 2, b * 4)",
    "F.dropout(x, a, False, False)",
    "F.dropout1d(x, p = a, training = False)",
    "F.alpha_dropout(x, a, False)",
    "F.leaky_relu(x, a, False)",
    "F.leaky_relu(x, a, True)",
    "F.elu(x, a, True)",
    "F.celu(x, a)",
    "F.hardtanh(x, -a, b, False)",
    "F.threshold(x, a, b)",
    "torch._C._nn.softplus(x, b * 4, a * 8)",
    "F.hardshrink(x, a)",
    "F.softshrink(x, a)",
    "F.rrelu(x, a, b, False)",
    "torch._C._nn.pad(x, (1, -1), 'constant', a)",
    "F.embedding(x.argmax(0), w, None, None, a, False, False)",
    "F.cross_entropy(x, x.argmin(1), v, label_smoothing = a)",
    "F.smooth_l1_loss(x, x * x, beta = b)",
    "F.huber_loss(x, x * x, reduction = 'none', delta = b)",
    "torch._C._nn.scaled_dot_product_attention(x, x, x, scale = a, is_causal = True)",
    f"F.multi_head_attention_forward({ATTENTION}, training = False)[0]",
    "torch.baddbmm(x, x, x, beta = a, alpha = b)",
    "x.log().baddbmm(batch1 = x, batch2 = x, beta = 0.0, alpha = b)",
    "x.masked_fill(x > a, b) ** 2 / a",
]


def dump_of(call):
    return f"""def forward(self, x: "f32[2, 4, 4]", v: "f32[4]", w: "f32[4, 4]", A: "f64[]", B: "f64[]"):
    a: "Sym(zf0)" = A.item();  A = None
    b: "Sym(zf1)" = B.item();  B = None
    y = {call}
    return (y,)"""


def arguments(a, b):
    floats = (torch.tensor(value, dtype=torch.float64) for value in (a, b))
    return [torch.randn(2, 4, 4), torch.rand(4), torch.rand(4, 4), *floats]


@pytest.mark.parametrize("call", CALLS)
def test_each_call_takes_its_floats_from_the_arguments(call, assert_close):
    graph = read_text(dump_of(call))
    assert not [node for node in graph.module.graph.nodes if "unsupported" in node.meta]
    for inputs in (arguments(0.1, 0.3), arguments(0.5, 0.75)):
        got, want = graph.evaluate(inputs), graph.reference(inputs)
        assert_close((got.outputs, got.inputs), (want.outputs, want.inputs))


def test_a_dynamic_compile_follows_the_floats_of_each_call(each_target, assert_close):
    layers = (nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1), nn.BatchNorm1d(8), nn.LeakyReLU(0.2))
    module, inputs = dynamo(nn.Sequential(*layers).eval(), (torch.randn(3, 8),), dynamic=True)
    run = fxkiln.compile(read_text(module.print_readable(print_output=False)), target=each_target)
    inputs = [int(value) if isinstance(value, torch.SymInt) else value.detach() for value in inputs]
    changed = [value + 0.25 if getattr(value, "dtype", None) == torch.float64 else value for value in inputs]
    assert not torch.allclose(module(*inputs)[0], module(*changed)[0])
    for call in (inputs, changed):
        assert_close(run(*call), module(*call))


def test_dropout_in_training_drops_the_share_that_a_call_gives():
    graph = read_text(dump_of("F.dropout(x, a, True) + F.dropout1d(x, b, True)"))
    check = EagerCheck(graph, fxkiln.compile(graph))
    for shares in ((0.0, 1.0), (0.25, 0.5), (1.0, 0.0)):
        comparisons = check(arguments(*shares))
        assert comparisons and all(comparison.ok for comparison in comparisons)
    with pytest.raises(fxkiln.Error, match="between 0 and 1"):
        check(arguments(1.5, 0.0))


def test_a_float_that_decides_a_size_can_be_fixed_as_advised(assert_close):
    text = dump_of("F.interpolate(x, None, b)")
    with pytest.raises(fxkiln.UnsupportedOpError, match=r"try: fix the value of B, as in --shape B=2\.0"):
        read_text(text)
    inputs = arguments(0.0, 0.0)[:-1]
    got = read_text(text, shapes={"B": "2.0"}).evaluate(inputs).outputs
    assert_close(got, F.interpolate(inputs[0], scale_factor=2.0))
