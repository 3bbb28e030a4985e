"""The `torch.compile` back end."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import fxkiln
from fxkiln._torch.dynamo.backend import FallbackWarning

pytestmark = pytest.mark.filterwarnings("error::fxkiln._torch.dynamo.backend.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="fxkiln", dynamic=dynamic, fullgraph=True, options=options or None)


def test_forward_and_backward_with_dynamic_shapes(assert_close):
    eager = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    model = copy.deepcopy(eager)
    run = compiled(model, dynamic=True)
    for rows in (5, 9):
        x = randn(rows, 6)
        got, want = run(x), eager(x)
        for result in (got, want):
            result.square().sum().backward()
        assert_close(got, want)
        assert_close(model.state_dict(), eager.state_dict())
        assert_close(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, eager)))


def test_aliasing_layout_and_mutation_are_eagers(assert_close):
    def function(x, cache):
        cache[1] += x[0]
        y = x.T.sin()
        return y, y[1:], x[:, 1], cache

    x, mine, theirs = randn(3, 4), torch.zeros(2, 4), torch.zeros(2, 4)
    got, want = compiled(function)(x, mine), function(x, theirs)
    assert_close((got, mine), (want, theirs))
    assert [part.stride() for part in got] == [part.stride() for part in want]
    assert got[1]._base is got[0] or got[1].data_ptr() == got[0][1:].data_ptr()
    assert got[2].data_ptr() == x[:, 1].data_ptr()
    assert got[3] is mine


@torch.no_grad()
def test_the_inference_paths_of_pytorchs_attention_layers(assert_close):
    layers = [
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=n).eval() for n in (False, True)
    ]

    def function(x, padding):
        x = layers[1](layers[0](x, src_key_padding_mask=padding))
        return layers[0].self_attn(x, x, x, key_padding_mask=padding)

    arguments = randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    assert_close(compiled(function)(*arguments), function(*arguments))


def _partly_unsupported(x):
    values = torch.linalg.eigvals(x @ x.T).real
    return torch.linalg.ldl_factor_ex(x * 0.1)[0].T + values.cos(), x[x > 0].sum() * 2


def test_unsupported_operations_run_in_eager_with_one_warning(assert_close):
    run = compiled(_partly_unsupported)
    with pytest.warns(FallbackWarning) as caught:
        for x in randn(2, 4, 4):
            assert_close(run(x.clone()), _partly_unsupported(x))
    (message,) = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    assert "linalg_eig" in message
    assert "ldl_factor" in message
    assert "aten.mm" not in message


def test_fallback_can_be_made_an_error():
    with pytest.raises(fxkiln.UnsupportedOpError, match=r"(?s)linalg_eig.*test_torch_compile\.py.*ldl_"):
        compiled(_partly_unsupported, fallback=False)(randn(4, 4))


def test_sizes_that_the_first_trace_ruled_out_are_traced_again(assert_close):
    def function(x, shift):
        return F.pad(x, (shift, 1)) * shift

    run = compiled(function, dynamic=True)
    for size, shift in ((5, 2), (7, 3), (6, -2)):
        x = randn(size)
        assert_close(run(x, shift), function(x, shift))


def test_dropout_follows_torchs_generator_and_backward_has_the_same_mask():
    run = compiled(nn.Dropout(0.5))
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        x = torch.ones(256, requires_grad=True)
        results.append(run(x))
        results[-1].sum().backward()
        assert torch.equal(x.grad, results[-1])
    assert torch.equal(results[0], results[2])
    assert not torch.equal(results[0], results[1])


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_weights_that_change_are_followed(freeze, assert_close):
    first, second, x = nn.Linear(5, 7), nn.Linear(5, 7), randn(3, 5)
    runs = {model: compiled(model, freeze=freeze) for model in (first, second)}
    for model in (first, second, first):
        assert_close(runs[model](x), model(x))
        model.weight.mul_(2)


@pytest.mark.parametrize("options", [{"target": "tpu"}, {"no_such_option": 1}])
def test_bad_options_are_named(options):
    with pytest.raises(fxkiln.UsageError, match=r"tpu|no_such_option"):
        compiled(torch.sin, **options)(randn(2))
