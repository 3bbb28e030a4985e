"""Types that a dump omits come from weights, from options, from use, or are assumed aloud."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxkiln
from fxkiln._base.signature import TensorType
from fxkiln._sources.dumps import read_text


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 12), nn.LayerNorm(12)
        self.qkv, self.head = nn.Linear(12, 36), nn.Linear(12, 2, bias=False)
        self.mask = torch.randn(5, 5)

    def forward(self, ids):
        hidden = self.norm(self.embedding(ids.view(-1, 5)))
        q, k, v = self.qkv(hidden).view(1, 5, 3, 12).transpose(1, 2).split(4, -1)
        mixed = F.softmax(q @ k.transpose(2, 3) + self.mask, -1) @ v
        return self.head(mixed.transpose(1, 2).reshape(1, 5, 12) + hidden)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.head = nn.Conv2d(6, 6, 5, padding=2, groups=6), nn.Linear(6, 10)

    def forward(self, image):
        features = self.stem(image)
        return self.head((self.depthwise(features) + features).mean((2, 3), keepdim=True).view(1, 6))


def traced(model, *args):
    module = make_fx(model.eval().requires_grad_(False))(*args)
    return module, {
        node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")
    }


@pytest.fixture(scope="module")
def encoder():
    return traced(Encoder(), torch.randint(50, (1, 5)))


def test_shapes_follow_from_use_and_the_rest_is_assumed(encoder):
    module, weights = encoder
    graph = read_text(str(module.graph))
    shapes = {weight.name: weight.type.shape for weight in graph.signature.weights}
    wrong = {name for name, value in weights.items() if shapes[name] != value.shape}
    assert graph.signature.inputs[0].type == TensorType("i64", (1, 5))
    assert len(wrong) == 2  # The number of rows of the table, and how the mask broadcasts.
    for name in wrong:
        assert any(f"--shape {name}=" in assumption for assumption in graph.assumptions)
    assert not graph.weights


def test_a_convolutional_network_reads_with_no_shapes_at_all():
    module, weights = traced(Convolutional(), torch.randn(1, 3, 16, 16))
    assert len(read_text(module.code).signature.weights) == len(weights)
    assert read_text(module.code, weights=weights).signature.inputs[0].type.shape[:2] == (1, 3)


@pytest.mark.parametrize("form", ["torch", "numpy", "file"])
def test_weights_give_shapes_and_values(encoder, form, tmp_path, assert_close):
    module, weights = encoder
    given = {name: np.asarray(value) for name, value in weights.items()} if form == "numpy" else weights
    if form == "file":
        save_file(weights, given := tmp_path / "weights.safetensors")
    graph, ids = read_text(str(module.graph), weights=given), torch.randint(50, (1, 5))
    assert_close(graph.evaluate([ids]).outputs, module(ids))
    assert len(graph.assumptions) == 1


def test_values_are_not_kept(encoder):
    class Counting(Mapping):
        __iter__, __len__, reads = encoder[1].__iter__, encoder[1].__len__, 0

        def __getitem__(self, name):
            self.reads += 1
            return encoder[1][name]

    weights = Counting()
    graph = read_text(encoder[0].code, weights=weights)
    graph.weights["_param_constant0"]
    assert weights.reads == len(weights) + 1


@pytest.mark.parametrize(
    "given, dtype, shape",
    [
        ("1x128xi64", "i64", (1, 128)),
        ("?x4xbf16", "bf16", ("x_0", 4)),
        ("batchx4xf16", "f16", ("batch", 4)),
        ("f32[s0, 2*s0]", "f32", ("s0", "2*s0")),
        ("3xi1", "bool", (3,)),
        ("f64", "f64", ()),
        ((2, 3), "f32", (2, 3)),
    ],
)
def test_spellings_of_a_shape(given, dtype, shape):
    declared = read_text("def forward(self, x):\n  return x", shapes={"x": given}).signature.inputs[0].type
    assert (declared.dtype, [str(size).replace(" ", "") for size in declared.shape]) == (
        dtype,
        list(map(str, shape)),
    )


def test_mistakes_in_the_options_are_named(encoder, tmp_path):
    code = encoder[0].code
    with pytest.raises(fxkiln.UsageError, match="'arg0', which the graph does not have; it has arg0_1"):
        read_text(code, shapes={"arg0": "1x5xi64"})
    with pytest.raises(fxkiln.UsageError, match="cannot read the shape 'big'"):
        read_text(code, shapes={"arg0_1": "big"})
    with pytest.raises(
        fxkiln.ReadError, match="needs _param_constant1 to be 12xf32, but the weights hold 3xf32"
    ):
        read_text(code, shapes={"_param_constant1": "12xf32"}, weights={"_param_constant1": torch.ones(3)})
    (tmp_path / "w.safetensors").write_bytes(b"not weights")
    with pytest.raises(fxkiln.ReadError, match=r"w\.safetensors is neither"):
        read_text(code, weights=tmp_path / "w.safetensors")


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, None])
def test_labels_are_integers(trace):
    def loss(scores, labels):
        return F.cross_entropy(scores.view(-1, 3), labels.view(-1))

    decomposed = make_fx(loss, decomposition_table=torch._decomp.core_aten_decompositions())
    module = trace(loss) if trace else decomposed(torch.randn(8, 3), torch.randint(3, (8,)))
    assert [entry.type.dtype for entry in read_text(module.code).signature.inputs] == ["f32", "i64"]


def test_sizes_pass_through_an_operation_with_several_results():
    module, weights = traced(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8)), torch.randn(5, 6))
    graph = read_text(str(module.graph), shapes={"arg0_1": "5x6xf32"})
    assert {w.name: w.type.shape for w in graph.signature.weights} == {n: v.shape for n, v in weights.items()}


def test_weights_give_the_types_of_lifted_parameters():
    text = "def forward(self, p_scale, x):\n  y = x * p_scale;  x = None\n  return y"
    graph = read_text(text, weights={"p_scale": torch.ones(5, 7).half()})
    assert graph.signature.inputs[0].type == TensorType("f16", (5, 7))


def test_an_assumption_that_fails_names_the_option():
    text = "def forward(self, unrelated, x):\n  y = torch.pixel_shuffle(x, 3);  x = None\n  return y"
    with pytest.raises(fxkiln.ReadError, match=r"2: the dump does not give the shape of x.*--shape x="):
        read_text(text)


def test_types_spread_through_quantisation():
    quantised = "torch.ops.quantized_decomposed"
    text = f"""def forward(self, x):
        w = {quantised}.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, -127, 127, torch.int8)
        q = {quantised}.quantize_per_tensor.default(x, 0.02, 3, 0, 255, torch.uint8)
        dq = {quantised}.dequantize_per_tensor.default(q, 0.02, 3, 0, 255, torch.uint8)
        y = torch.ops.aten.conv2d.default(dq, w, self.bias, [1, 1], [2, 2])
        return y"""
    signature = read_text(text, shapes={"x": "1x3x9x9xf32", "bias": "6xf32"}).signature
    assert {weight.name: weight.type for weight in signature.weights} == {
        "codes": TensorType("i8", (6, 3, 5, 5)),
        "scales": TensorType("f32", (6,)),
        "zeros": TensorType("i64", (6,)),
        "bias": TensorType("f32", (6,)),
    }
    assert read_text(text, shapes={"codes": "6x3x5x5xi8"}).signature.inputs[0].type.shape[1] == 3
