"""Programs that can see a small liberty which a kernel takes, and so must get none."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fxkiln


def overflowing(x, y):
    square = x * x
    return square, square.isinf(), torch.where(square.isinf(), 0, square), square / 4, (x * y).float()


def own_maximum(x, y):
    product, probabilities, scores = x * y, (y / 8).softmax(-1), y @ y.T
    return [
        (each == each.amax(-1, keepdim=True)).any(-1) for each in (product, probabilities, scores, -product.T)
    ]


def steps(x, y):
    ratio = y / 3
    return ratio.floor(), ratio.int(), (y * 1.7).argmax(-1), y.float().mul(1.0003).half().float()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_comparisons_casts_and_results_see_one_half_value(each_target, dtype):
    def program(x, y):
        return [result for part in (overflowing, own_maximum, steps) for result in part(x, y)]

    torch.manual_seed(0)
    x, y = (
        torch.tensor([2.0, 400.0, -3e19] * 70).view(70, 3).clamp(-torch.finfo(dtype).max),
        torch.randn(70, 3),
    )
    x, y = x.to(dtype), (y * 5).to(dtype)
    for got, want in zip(
        fxkiln.compile(program, (x, y), target=each_target)(x, y), program(x, y), strict=True
    ):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sines_of_every_magnitude(each_target, dtype):
    def program(x):
        return x.sin(), x.cos()

    torch.manual_seed(0)
    exponents = torch.arange(0, 127 if dtype == torch.float32 else 1023, dtype=dtype)
    x = (torch.rand(8, len(exponents), dtype=dtype) * 2 - 1) * 2**exponents
    # Vulkan may round a product before it adds, which the reduction of small angles can see.
    tolerance = torch.finfo(dtype).eps * (
        4 + x.abs().where(x.abs() <= 2**30, 0) * each_target.startswith("vulkan")
    )
    for got, want in zip(fxkiln.compile(program, (x,), target=each_target)(x), program(x), strict=True):
        assert ((got - want).abs() <= tolerance).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_of_every_quotient(dtype):
    torch.manual_seed(0)
    reach = 120 if dtype == torch.float32 else 1000
    x = torch.randn(2 * reach + 1, dtype=dtype) * 2 ** torch.arange(
        -reach // 2, 3 * reach // 2 + 1, dtype=dtype
    ).clamp(max=reach)
    y = torch.randn(5, 1, dtype=dtype) * 2 ** torch.tensor(
        [[-0.8], [-0.3], [0], [0.1], [0.9]], dtype=dtype
    ).mul(reach)
    # Eager's vector code gives NaN where the quotient overflows.
    want = torch.from_numpy(np.fmod(x.numpy(), y.numpy()))
    torch.testing.assert_close(fxkiln.compile(torch.fmod, (x, y))(x, y), want, rtol=0, atol=0)


def test_one_head_of_queries_attends_to_each_head_of_keys(matches_eager):
    matches_eager(F.scaled_dot_product_attention, torch.randn(1, 5, 8), *torch.randn(2, 3, 7, 8))


READERS_OF_A_CONVOLUTION = {
    "root": (torch.sqrt, False),
    "sign": (lambda y: y > 0, False),
    "count": (lambda y: y.relu().amax(1).int(), False),
    "divisor": (lambda y: (1 / y).isinf(), False),
    "threshold": (lambda y: F.max_pool2d(y, 2).sigmoid() > 0.5, False),
    "relu": (lambda y: F.leaky_relu(y).clamp(max=6) + F.silu(y), True),
    "attention": (lambda y: F.scaled_dot_product_attention(y, y, y), True),
    "shifted root": (lambda y: (y * y + 1).sqrt(), True),
    "normalised": (lambda y: F.instance_norm(y).argmax(1)[:, 6:9, 8:12] >= 0, True),
}


@pytest.mark.parametrize("name", READERS_OF_A_CONVOLUTION)
def test_winograd_is_left_out_where_its_noise_would_show(name, assert_close):
    reader, is_used = READERS_OF_A_CONVOLUTION[name]

    def program(x, w):
        return reader(F.conv2d(x, w, padding=1))

    torch.manual_seed(0)
    x, w = torch.zeros(1, 32, 24, 24), torch.randint(2, (32, 32, 3, 3)).float()
    x[..., 5:11, 7:14] = torch.randint(2, (32, 6, 7))
    lowered = fxkiln.capture(program, (x, w)).lower()
    assert ("winograd" in {dispatch.kind for dispatch in lowered.report.dispatches}) == is_used
    if not is_used:
        assert_close(lowered.compile().load()(x, w), program(x, w))


def test_entry_points_may_give_one_name_to_different_sizes(assert_close):
    graphs = {
        name: fxkiln.capture(
            lambda x: x.sum(1), (torch.ones(16, size),), dynamic_shapes=({1: Dim("n", min=least)},)
        )
        for name, least, size in (("long", 4096, 5000), ("short", 1, 5), ("alike", 1, 5000))
    }
    module, x = fxkiln.compile(graphs), torch.randn(16, 5)
    assert_close([module["short"](x), module["alike"](x)], [x.sum(1)] * 2)


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x + 1], ids=["views", "arithmetic"])
def test_a_long_chain_of_reshapes_stays_small(matches_eager, between):
    def program(x):
        for _ in range(12):
            x = between(between(x.reshape(6, 35).T).reshape(10, 21).T)
        return x + 1

    matches_eager(program, torch.randn(210))
    assert len(fxkiln.capture(program, (torch.ones(210),)).lower().mlir) < 300_000


def test_a_constant_image_is_normalised_to_zero(each_target):
    def program(x):
        return F.group_norm(x, 2), *torch.var_mean(x, (0, 2, 3))

    x = torch.full((1, 4, 150, 150), 123.456)
    normalised, variance, mean = fxkiln.compile(program, (x,), target=each_target)(x)
    assert (normalised.abs().max(), variance.max(), mean.unique()) == (0, 0, x.max())


def test_a_short_constant_has_no_spread(each_target):
    def program(x):
        return x.std(1), x.mT.contiguous().var(2), x[:, :7].var(1, correction=0)

    x = torch.linspace(0.1, 7.3, 40).view(4, 1, 10).repeat(1, 11, 1)
    assert not any(each.any() for each in fxkiln.compile(program, (x,), target=each_target)(x))


def test_a_constant_row_is_normalised_to_zero(each_target):
    def program(x):
        return [torch.nn.functional.layer_norm(x[:, :n], (n,), eps=1e-12) for n in (3, 13, 384)]

    x = torch.linspace(-7.3, 300, 40).view(40, 1).repeat(1, 384)
    assert not any(each.any() for each in fxkiln.compile(program, (x,), target=each_target)(x))


def test_a_masked_softmax_over_one_element(each_target, matches_eager):
    def program(x, hidden):
        y = x.masked_fill(hidden, -torch.inf)
        return y.softmax(1), (y * 2).log_softmax(1).nan_to_num(3)

    matches_eager(program, torch.randn(2, 1, 37), torch.rand(2, 1, 37) < 0.4, target=each_target)


@pytest.mark.parametrize("length", [32, 2101])
def test_interleaved_results_are_exact(length):
    def program(x, words):
        resized = (
            F.interpolate(x[None], scale_factor=n, mode=m) for n, m in ((2, "nearest"), (4, "nearest-exact"))
        )
        return (
            x.t().contiguous(),
            torch.stack([x[0].half(), x[1].half()], -1),
            (x > 0).repeat_interleave(3, 1),
            words.t() + torch.arange(4).to(words.dtype),
            F.interpolate(x[None, None], size=(3, 2 * x.shape[1])),
            *resized,
        )

    inputs = torch.randn(3, length), torch.randint(-99, 99, (4, length), dtype=torch.int8)
    torch.testing.assert_close(fxkiln.compile(program, inputs)(*inputs), program(*inputs), rtol=0, atol=0)


def test_a_sum_far_longer_than_its_example_keeps_its_digits(each_target, assert_close):
    def program(x):
        return x.mean(0), x.sum(), x.view(-1, 2, 2)[:, :, 0].square().sum((0, 1))

    sizes, rows = ({0: Dim("rows")},), 1_000_000 if each_target == "cpu" else 50_000
    module = fxkiln.compile(program, (torch.ones(8, 4),), dynamic_shapes=sizes, target=each_target)
    for x in (torch.full((rows, 4), 0.1), torch.rand(2049, 4), torch.rand(1, 4)):
        assert_close(module(x), [result.float() for result in program(x.double())], 2e-5)


def test_a_large_integer_is_not_taken_for_a_large_tensor(each_target, matches_eager):
    def program(x):
        positions = torch.arange(x.shape[0])
        return x + positions * 1000003 % 1021, positions * x.shape[0] // 7

    short, long = (torch.zeros(length, dtype=torch.int64) for length in (8, 50_000))
    matches_eager(program, short, also=[(long,)], dynamic_shapes=({0: Dim("n")},), target=each_target)


def test_a_number_keeps_its_sign_beside_an_unsigned_one(matches_eager):
    def program(signed, unsigned):
        return (unsigned > 3) & (signed > 3), (signed >= 5) | (unsigned >= 5)

    values = torch.arange(-32, 32)
    matches_eager(program, values.to(torch.int8), values.to(torch.uint8))
