"""`flex_attention` against eager, and as one kernel."""

import pytest
import torch
from small_programs import Holding
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxkiln

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def documents(q, k, v, slopes, ids):
    """ALiBi and a soft cap, causal inside each document. The first query of each sees nothing."""

    def biased(score, batch, head, query, key):
        return 20 * torch.tanh(score / 20) + slopes[head] * (key - query)

    def visible(batch, head, query, key):
        return (query > key) & (ids[batch][query] == ids[batch, key])

    blocks = create_block_mask(visible, q.shape[0], None, q.shape[2], k.shape[2], device="cpu")
    return flex_attention(q, k, v, biased, blocks, enable_gqa=True)


def inputs(length):
    ids = torch.randint(3, (2, length)).sort().values
    return torch.randn(2, 4, length, 16), *torch.randn(2, 2, 2, length, 16).clone(), torch.rand(4), ids


@pytest.fixture(scope="module")
def graph():
    return fxkiln.capture(documents, inputs(24))


def test_it_is_one_kernel(graph, each_target, assert_close):
    lowered, given = graph.lower(each_target), inputs(24)
    assert [dispatch.kind for dispatch in lowered.report.dispatches].count("attention") == 1
    assert_close(lowered.compile().load()(*given), documents(*given))


@pytest.mark.slow
def test_an_exported_program_is_one_kernel_too(assert_close):
    given = inputs(24)
    lowered = fxkiln.capture(torch.export.export(Holding(lambda _, *x: documents(*x)), given)).lower()
    assert [dispatch.kind for dispatch in lowered.report.dispatches].count("attention") == 1
    assert_close(lowered.compile().load()(*given), documents(*given))


@pytest.mark.slow
@pytest.mark.parametrize(
    "through", [lambda backend: backend, lambda backend: aot_autograd(fw_compiler=backend)]
)
def test_a_dump(through, tmp_path, assert_close):
    def model(q, slopes):
        return flex_attention(q, q + 1, q * 2, lambda s, b, h, m, n: s + slopes[h] * (n - m), blocks)

    def keep(module, _):
        (tmp_path / "dump.txt").write_text(module.print_readable(print_output=False))
        return lambda *values: seen.extend(values) or module(*values)

    blocks, seen = create_block_mask(lambda b, h, m, n: m >= n, None, None, 12, 12, device="cpu"), []
    want = torch.compile(model, backend=through(keep), dynamic=False)(torch.randn(1, 2, 12, 8), torch.rand(2))
    assert_close(fxkiln.compile(tmp_path / "dump.txt")(*seen)[0], want)


@pytest.mark.slow
def test_any_length(matches_eager):
    def model(q, k):
        return flex_attention(q, k, k, lambda s, b, h, m, n: s - (m - n).abs())

    later = [(torch.randn(1, 2, 3, 8), torch.randn(1, 2, 70, 8))]
    sizes = ({2: Dim("queries")}, {2: Dim("keys")})
    matches_eager(model, torch.randn(1, 2, 9, 8), torch.randn(1, 2, 5, 8), also=later, dynamic_shapes=sizes)


@pytest.mark.slow
def test_a_block_mask_that_the_model_holds(matches_eager):
    blocks = create_block_mask(lambda b, h, m, n: (m - n).abs() < 3, None, None, 12, 12, device="cpu")
    x = torch.randn(1, 2, 12, 8)
    matches_eager(lambda x: flex_attention(x, x * 2, x + 1, block_mask=blocks), x)
    with pytest.raises(fxkiln.CaptureError, match="let the model hold it"):
        fxkiln.capture(lambda x, blocks: flex_attention(x, x, x, block_mask=blocks), (x, blocks))
