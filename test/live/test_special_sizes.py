"""A size that the model or PyTorch asks about is allowed if the answer changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from small_programs import Holding
from torch import nn
from torch.export import Dim

import fxkiln
from fxkiln._base.sizes import facts, solve


def evaluated(graph, x):
    solve(graph.signature, facts(graph.signature, {graph.signature.inputs[0].name: x}))
    return graph.evaluate([x]).outputs


@pytest.mark.parametrize(
    ("index", "source"),
    [((..., [3]), (..., slice(-1, None))), ((..., 2), (..., 0)), ((..., [0, 2]), (..., slice(2)))],
)
def test_a_batch_of_one_after_an_indexed_write(index, source, assert_close):
    def assemble(x):
        out = x.new_zeros(x.shape[0], 4)
        out[index] = x[source]
        return out

    graph = fxkiln.capture(assemble, (torch.randn(5, 7),), dynamic_shapes=({0: Dim("b")},))
    x = torch.randn(1, 7)
    assert_close(evaluated(graph, x), [assemble(x)])


def positions(native):
    """Embeddings for 4 x 4 patches, which are resized for any other image."""

    def forward(self, image):
        height, width = image.shape[1] // 2, image.shape[2] // 2
        table = native(self.table)
        if height * width != 16 or image.shape[1] != image.shape[2]:
            grid = self.table[:, 1:].reshape(1, 4, 4, 3).permute(0, 3, 1, 2)
            grid = F.interpolate(grid, size=(height, width), mode="bicubic").permute(0, 2, 3, 1)
            table = torch.cat([self.table[:, :1], grid.view(1, -1, 3)], 1)
        return table * image.mean((1, 2), keepdim=True)

    model = Holding(forward)
    model.table = nn.Parameter(torch.randn(1, 17, 3))
    return model


SIZES = ({0: Dim("batch"), 1: Dim("height"), 2: Dim("width")},)


@pytest.mark.parametrize("example", [(2, 12, 10), (2, 8, 8)])
def test_a_shortcut_for_the_native_resolution(example, assert_close):
    model = positions(lambda table: table)
    graph = fxkiln.capture(model, (torch.randn(example),), dynamic_shapes=SIZES)
    for shape in ((2, 8, 8), (1, 8, 8), (3, 6, 14)):
        x = torch.randn(shape)
        assert_close(evaluated(graph, x), [model(x)])


def test_a_shortcut_that_computes_something_else_stays_refused():
    model = positions(lambda table: torch.cat([table[:, 1:], table[:, :1]], 1))
    graph = fxkiln.capture(model, (torch.randn(2, 12, 10),), dynamic_shapes=SIZES)
    with pytest.raises(fxkiln.CallError, match="16"):
        evaluated(graph, torch.randn(2, 8, 8))


def test_unflatten_of_an_empty_tensor():
    graph = fxkiln.capture(lambda x: x.unflatten(0, (3, -1)), (torch.zeros(6, 0),))
    assert graph.signature.outputs[0].type.shape == (3, 2, 0)
