"""Models that torchao and PT2E have quantised give eager's results, from the narrow kernels."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional as F

import fxkiln

pytestmark = pytest.mark.filterwarnings("ignore")
slow, ops, aten = pytest.mark.slow, torch.ops.quantized_decomposed, torch.ops.aten
TARGETS = ["cpu", *(pytest.param(each, marks=slow) for each in ("cpu:x86-64-v3", "cuda", "vulkan"))]


@pytest.fixture
def target(request):
    return request.param if request.param.startswith("cpu") else request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def in_whole_numbers(report):
    return [each.precision for each in report.narrowed if not each.reason]


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


class Holder(nn.Module):
    def __init__(self, **buffers):
        super().__init__()
        for name, value in buffers.items():
            self.register_buffer(name, value)


class Pairs(Holder):
    """As `convert_pt2e` leaves a model: static and dynamic activations, with zero points on both sides."""

    def __init__(self):
        scales, zeros = torch.rand(32) / 99, torch.randint(-9, 9, (32,))
        weights = {"filters": (32, 20, 3, 3), "points": (32, 32, 1, 1), "matrix": (32, 40), "table": (32, 16)}
        super().__init__(scales=scales, zeros=zeros, **{k: random_bytes(*v) for k, v in weights.items()})

    def forward(self, image, x, ids):
        def weight(codes):
            return ops.dequantize_per_channel(codes, self.scales, self.zeros, 0, -128, 127, torch.int8)

        def static(value, *form):
            return ops.dequantize_per_tensor(ops.quantize_per_tensor(value, *form), *form)

        first = F.conv2d(static(image, 0.02, 117, 0, 255, torch.uint8), weight(self.filters), padding=1)
        second = F.conv2d(static(first, 0.5, -3, -128, 127, torch.int8), weight(self.points))
        form = (*ops.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8), -128, 127, torch.int8)
        dynamic = ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(x, *form), *form)
        return first, second, F.linear(dynamic, weight(self.matrix)), F.embedding(ids, weight(self.table))

    inputs = staticmethod(lambda: (torch.randn(2, 20, 5, 6), torch.randn(3, 40), torch.tensor([31, 2])))


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_pairs_of_quantise_and_dequantise_multiply_bytes_unasked(matches_eager, target):
    report = matches_eager(Pairs(), *Pairs.inputs(), target=target, tol=2e-5).report
    assert in_whole_numbers(report) == ["int8"] * 4 and not report.not_narrowed


@slow
def test_a_dump_of_them(tmp_path, assert_close):
    model, inputs = Pairs(), Pairs.inputs()
    program = torch.export.export(model, inputs)
    (path := tmp_path / "dump.txt").write_text(program.module().print_readable(print_output=False))
    module = fxkiln.compile(path, weights=model.state_dict())
    assert_close(module(*inputs), model(*inputs), 2e-5)
    assert in_whole_numbers(module.report) == ["int8"] * 4


class Packed(Holder):
    def __init__(self):
        halves = torch.randint(16, (80, 128), dtype=torch.int32)
        super().__init__(
            packed=aten._convert_weight_to_int4pack_for_cpu(halves, 1),
            affine=torch.randn(2, 80, 2),
            whole=random_bytes(24, 128),
            scales=torch.rand(24),
        )

    def forward(self, x):
        four = aten._weight_int4pack_mm_for_cpu(x, self.packed, 64, self.affine)
        return four, aten._weight_int8pack_mm(x, self.whole, self.scales)


@pytest.mark.parametrize("precision", [pytest.param(None, marks=slow), "int4"])
@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_pytorchs_packed_weights(matches_eager, precision, target):
    x = torch.randint(-127, 128, (9, 128)) / 64
    x[:, 1::2] = -x[:, 1::2].copysign(x[:, ::2])
    x[:, ::32], x[:, 1::32] = 127 / 64, 0  # Rounding then changes nothing, with headroom or without.
    report = matches_eager(Packed(), x, precision=precision, target=target, tol=2e-5).report
    assert [each.precision for each in report.narrowed] == ["int4", "int8"]
    assert len(in_whole_numbers(report)) == 2 * bool(precision)


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_int_mm_is_exact_past_what_f32_holds(matches_eager, target):
    class Exact(Holder):
        def forward(self, x):
            return torch._int_mm(x, self.deep.t()), x[:2, :50].to(torch.uint8).int() @ self.shallow.int()

    model, x = Exact(deep=random_bytes(17, 2100), shallow=random_bytes(50, 9)), random_bytes(11, 2100)
    model.deep[0], x[0], x[0, 0] = -128, -128, 1
    model.deep[0, 0] = 1
    assert in_whole_numbers(matches_eager(model, x, target=target).report) == ["int8"] * 2


def test_a_quantised_depthwise_convolution_is_said_to_be_widened():
    class Depthwise(Holder):
        def forward(self, x):
            return F.conv2d(x, self.filters.float() * 0.1, groups=4)

    report = (
        fxkiln.capture(Depthwise(filters=random_bytes(4, 1, 3, 3)), (torch.randn(1, 4, 5, 5),)).lower().report
    )
    assert ["widened at load" in each.reason for each in report.not_narrowed] == [True]


def torchao_model(form):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8 weights": ao.Int8WeightOnlyConfig,
        "int8 dynamic": ao.Int8DynamicActivationInt8WeightConfig,
        "grouped int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4 dynamic": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    }[form]()
    ao.quantize_(model := nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 24)), config)
    return model


FORMS = ["int8 weights", "int8 dynamic", "grouped int4", "int4 dynamic"]


@slow
@pytest.mark.parametrize("form", FORMS)
def test_torchao(assert_close, form):
    model, other, x = torchao_model(form), torchao_model(form), torch.randn(8, 128)
    graph = fxkiln.capture(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    compiled = graph.lower().compile()
    assert [each.weight for each in compiled.report.narrowed] == ["0.weight.qdata", "2.weight.qdata"]
    assert len(in_whole_numbers(compiled.report)) == 2 * ("dynamic" in form)
    assert_close(compiled.load()(x[:5]), model(x[:5]), 1e-4)
    assert_close(compiled.load(weights=other.state_dict())(x), other(x), 1e-4)
    if "dynamic" not in form:
        module = fxkiln.compile(graph, precision="int8")
        assert len(in_whole_numbers(module.report)) == 2
        assert_close(module(x), model(x), 2e-2)


@slow
@pytest.mark.parametrize("form", ["int8 dynamic", "int4 dynamic"])
def test_a_dump_of_torchaos_operations(tmp_path, assert_close, form):
    model, x = torchao_model(form), torch.randn(8, 128)
    pytest.importorskip("torchao.utils").unwrap_tensor_subclass(model)
    program = torch.export.export(model, (x,)).module()
    (path := tmp_path / "dump.txt").write_text(program.print_readable(print_output=False))
    module = fxkiln.compile(path, weights=program.state_dict())
    assert_close(module(x)[0], model(x), 1e-4)
    assert len(in_whole_numbers(module.report)) == 2


@slow
def test_torchao_under_torch_compile(assert_close):
    model, x = torchao_model("int8 dynamic"), torch.randn(8, 128)
    assert_close(torch.compile(model, backend="fxkiln", fullgraph=True)(x), model(x), 1e-4)


@slow
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_convert_pt2e(matches_eager, is_dynamic):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    x, quantizer = torch.randn(2, 16, 4, 4), x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic))
    observed = pt2e.prepare_pt2e(torch.export.export(nn.Sequential(*layers).eval(), (x,)).module(), quantizer)
    observed(x)
    report = matches_eager(pt2e.convert_pt2e(observed), x).report
    assert in_whole_numbers(report)[-1:] == ["int8"] and not report.not_narrowed
