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


def cropped(x):
    kept = int(x.shape[1] * 0.8)
    assert isinstance(kept, int)
    return x[:, :kept].reshape(len(x), -1) / len(x), x[:, : int(x.shape[1] / 3)]


def test_int_and_len_leave_a_size_dynamic(matches_eager):
    later = [(torch.randn(shape),) for shape in ((5, 35), (2, 1001), (1, 7))]
    matches_eager(cropped, torch.randn(3, 20), also=later, dynamic_shapes=({0: Dim("b"), 1: Dim("n")},))
    assert not {"int", "len"} & globals().keys()


def test_code_that_sees_through_the_symbolic_int_keeps_its_meaning():
    def exact(x):
        return x * int(x.shape[0]) if type(x.dim()) is int else x

    with pytest.raises(fxkiln.CaptureError, match="holds only where it is 4"):
        fxkiln.capture(exact, (torch.ones(4),), dynamic_shapes=({0: Dim("n")},))


@pytest.mark.parametrize(
    "sizes",
    [
        (({0: Dim("n")}, None), {"z": {0: Dim("n")}}),
        {"args": [{0: Dim("n")}, {}], "named": {"z": {0: Dim("n")}}},
    ],
)
def test_starred_arguments_are_spelt_as_for_export(sizes):
    examples = (torch.ones(4), torch.ones(1)), {"z": torch.ones(4)}
    graph = fxkiln.capture(lambda *args, **named: sum(args) + named["z"], *examples, dynamic_shapes=sizes)
    assert [spec.type.shape for spec in graph.signature.inputs] == [("n",), (1,), ("n",)]


@pytest.mark.slow
@pytest.mark.parametrize("example", [(56, 56), (70, 98)])
def test_dinov2_at_its_native_resolution_and_others(example, assert_close):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    model = transformers.Dinov2Model(config).eval()
    model.embeddings.position_embeddings.data.normal_()
    sizes = ({0: Dim("batch"), 2: Dim("height", min=28), 3: Dim("width", min=28)},)
    run = fxkiln.compile(model, (torch.randn(2, 3, *example),), dynamic_shapes=sizes)
    for shape in ((2, 56, 56), (1, 56, 56), (1, 84, 84), (3, 28, 112), (2, 60, 60), (2, 56, 60), (1, 75, 45)):
        x = torch.randn(shape[0], 3, *shape[1:])
        assert_close(run(x).last_hidden_state, model(x).last_hidden_state.detach())


def test_an_automatic_size_of_one_may_be_broadcast(matches_eager):
    every = dict.fromkeys(range(2), Dim.AUTO)
    calls = [(torch.randn(rows, columns), torch.randn(1, columns)) for rows, columns in ((5, 4), (2, 9))]
    matches_eager(lambda x, y: x + y, *calls[0], also=calls[1:], dynamic_shapes=(every, every))


def test_an_operation_that_fixes_its_automatic_sizes(matches_eager):
    every = dict.fromkeys(range(2), Dim.AUTO)
    run = matches_eager(torch.kron, torch.randn(5, 4), torch.randn(3, 2), dynamic_shapes=(every, every))
    with pytest.raises(fxkiln.CallError):
        run(torch.randn(6, 4), torch.randn(3, 2))


def put(x, rows, columns, values):
    return x.index_put([rows, columns], values, accumulate=True)


def test_indices_whose_automatic_sizes_of_one_are_broadcast(matches_eager):
    calls = [
        (torch.randn(4, 4), torch.randint(4, (a, 1)), torch.randint(4, (1, b)), torch.randn(a, b))
        for a, b in ((3, 5), (1, 2))
    ]
    matches_eager(put, *calls[0], also=calls[1:], dynamic_shapes=(dict.fromkeys(range(2), Dim.AUTO),) * 4)


@pytest.mark.parametrize("lengths", [(3, 3, 2), (3, 3, 1), (3, 2, 3)])
def test_an_indexed_write_relates_the_sizes_of_its_operands(lengths):
    def operands(a, b, c):
        return torch.randn(4, 4), torch.randint(4, (a,)), torch.randint(4, (b,)), torch.randn(c)

    run = fxkiln.compile(put, operands(3, 3, 3), dynamic_shapes=(None, *({0: Dim(name)} for name in "abc")))
    with pytest.raises(fxkiln.CallError):
        run(*operands(*lengths))
