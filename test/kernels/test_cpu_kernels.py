"""Each generator against eager, on random sizes, strides, dtypes and epilogues."""

import dataclasses
import math

import kernel_cases
import pytest
import torch
from kernel_cases import SEEDS, cases_of
from torch.nn import functional as F

import fxkiln
from fxkiln import _stages, pipelines
from fxkiln._runtime import discovery


@pytest.mark.parametrize("generator", kernel_cases.GENERATORS)
def test_random_programs(check_cases, generator):
    check_cases(cases_of([generator], SEEDS))


@pytest.mark.parametrize("shaped_like", [{"features": ("avx512f",)}, {"arch": "aarch64"}, {"features": ()}])
def test_other_register_sizes_on_this_machine(check_cases, monkeypatch, shaped_like):
    """Kernels tiled for another CPU, but in this one's instructions, so that they run anywhere."""
    target = dataclasses.replace(pipelines.parse_target("cpu"), cache_bytes=256 << 10, **shaped_like)
    monkeypatch.setattr(_stages, "resolve_target", lambda name: target)
    monkeypatch.setattr(discovery, "shortfall", lambda device, needs: [])
    check_cases(cases_of(kernel_cases.GENERATORS, range(20, 22)))


@pytest.mark.parametrize("target", ["cpu:x86-64-v4", "cpu:x86-64-v2", "cpu:neoverse-n1"])
def test_named_processors_compile_and_run_or_are_refused(assert_close, target):
    def block(x, w):
        y = F.gelu(F.layer_norm(x, (40,)) @ w.float())
        return F.scaled_dot_product_attention(y, y, y).sin()

    inputs = torch.randn(2, 3, 13, 40), torch.randn(40, 24).half() / 6
    compiled = fxkiln.capture(block, inputs).lower(target).compile()
    try:
        module = compiled.load()
    except fxkiln.DeviceError as refusal:
        assert target in str(refusal)
    else:
        assert_close(module(*inputs), block(*inputs))


def test_dynamic_sizes(matches_eager):
    weight, window = torch.randn(24, 37), torch.randn(16, 16, 3, 3)

    def block(x, image):
        y = (x @ weight).softmax(1)
        z = F.conv2d(image, window, padding=1).relu()
        z = F.conv2d(z, window[:, :1], padding=1, groups=16)
        return (
            F.scaled_dot_product_attention(y, y, y),
            x.transpose(1, 2) @ y,
            F.group_norm(z, 2),
            y.sum((0, 1)),
        )

    def inputs(batch, length, height, width):
        return torch.randn(batch, length, 24), torch.randn(batch, 16, height, width)

    batch, length, height, width = (torch.export.Dim(name) for name in ("batch", "length", "height", "width"))
    matches_eager(
        block,
        *inputs(2, 20, 24, 25),
        also=[inputs(1, 1, 2, 3), inputs(3, 601, 7, 19), inputs(2, 6, 33, 4)],
        dynamic_shapes=({0: batch, 1: length}, {0: batch, 2: height, 3: width}),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_rows_by_weights_far_larger_than_the_cache(matches_eager, dynamic):
    """Such a product has taller and shallower blocks. No size here is a multiple of one."""
    shapes = ({0: torch.export.Dim("rows")},) if dynamic else None
    others = [(torch.randn(rows, 4099),) for rows in (2, 145) if dynamic]
    matches_eager(torch.nn.Linear(4099, 1103), torch.randn(307, 4099), also=others, dynamic_shapes=shapes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_hidden_keys_are_skipped_unless_they_would_spoil_the_result(matches_eager, dynamic):
    def attend(q, k, v, bias):
        padded = q @ k.transpose(-1, -2) / 4 + bias
        later = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1)
        causal = (k @ q.transpose(-1, -2)).masked_fill(later, -math.inf)
        return padded.softmax(-1) @ v, causal.softmax(-1) @ v

    def arguments(length=701, spoilt=None, value=math.nan):
        tensors = [torch.randn(2, length, size) for size in (20, 20, 37)] + [torch.zeros(2, 1, length)]
        tensors[3][0, :, length // 3 :] = tensors[3][1, :, 5:-70] = -math.inf
        if spoilt is not None:
            tensors[spoilt][0, -1, -1] = value
        return tuple(tensors)

    calls = [arguments(spoilt=n, value=value) for n in range(4) for value in (math.nan, math.inf)]
    length = torch.export.Dim("length")
    shapes = [{1: length}] * 3 + [{2: length}] if dynamic else None
    calls += [arguments(size) for size in (3, 130) if dynamic]
    module = matches_eager(attend, *arguments(), also=calls, dynamic_shapes=shapes)
    assert [dispatch.kind for dispatch in module.report.dispatches].count("attention") == 2


@pytest.mark.parametrize("threads", [1, 3, 9])
def test_threads_do_each_unit_of_work_exactly_once(threads):
    """An update in place shows a unit that is done twice. Surplus threads start late, and are helped."""

    def accumulate(total, counts, x, w):
        total += x.relu() @ w
        counts += 1

    x, w = (torch.randint(-3, 4, shape).float() for shape in ((301, 70), (70, 192)))
    total, counts = torch.zeros(301, 192), torch.zeros(700, 301)
    rows = {0: torch.export.Dim("rows")}
    module = fxkiln.compile(
        accumulate, (total, counts, x, w), dynamic_shapes=(rows, None, rows, None), threads=threads
    )
    for _ in range(200):
        module(total, counts, x, w)
    assert torch.equal(total, 200 * (x.relu() @ w))
    assert counts.eq(200).all()


def test_a_long_variance_reads_its_input_once_and_keeps_its_digits(matches_eager):
    def variance(x):
        return torch.var(x, 1)

    calls = [
        (torch.randn(2, length) + torch.linspace(3e4, 3e4 + 5, length),) for length in (100_001, 3, 70_000)
    ]
    calls.append((calls[0][0].index_fill(1, torch.tensor(5), math.inf),))
    matches_eager(lambda x: (x - 1).square().sum(1), *calls[-1])
    module = matches_eager(variance, *calls[0], also=calls[1:], dynamic_shapes=({1: torch.export.Dim("n")},))
    assert sum(dispatch.bytes_moved for dispatch in module.report.dispatches) < 1.1 * calls[0][0].nbytes


def test_the_memory_of_attention_grows_linearly():
    def workspace(tokens):
        x = torch.empty(1, 4, tokens, 32)
        graph = fxkiln.capture(lambda x: F.scaled_dot_product_attention(x.exp(), x.sin(), x) + x.sum(), (x,))
        return graph.lower().report.workspace_bytes

    assert workspace(5120) <= 10 * workspace(512)
