"""What capture accepts, what it records, and how it refuses."""

import numpy as np
import pytest
import torch
from small_programs import Holding
from torch import nn, randn
from torch.export import Dim

import fxkiln


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, x, *, scale, square=False):
        y = self.layer(x) * scale
        self.seen += y.sum(0)
        return {"y": y * y if square else y}


def test_keyword_arguments_and_constraints(matches_eager):
    options = {"square": True, "scale": randn(3)}
    shapes = {"x": {0: Dim("rows", min=2, max=6)}, "scale": None, "square": None}
    module = matches_eager(
        Scaled(), randn(2, 4), kwargs=options, also=[(randn(6, 4),)], dynamic_shapes=shapes
    )
    state = module.get_state()["seen"]
    for rows in (1, 7):
        with pytest.raises(fxkiln.CallError, match="rows"):
            module(randn(rows, 4), **options)
    with pytest.raises(fxkiln.CallError, match="square was fixed at True"):
        module(randn(2, 4), scale=randn(3), square=False)
    assert (module.get_state()["seen"] == state).all()


@pytest.mark.parametrize("form", ["program", "functional", "file"])
def test_exported_programs(form, tmp_path, assert_close):
    model, scale = Scaled(), randn(3)
    shapes = {"x": {0: Dim("rows")}, "scale": None}
    program = torch.export.export(model, (randn(2, 4),), {"scale": scale}, dynamic_shapes=shapes)
    if form == "file":
        torch.export.save(program, tmp_path / "model.pt2")
        graph = fxkiln.read(tmp_path / "model.pt2")
    else:
        graph = fxkiln.capture(program.run_decompositions() if form == "functional" else program)
    assert graph.signature.input_tree.keys == ("x", "scale")
    x = randn(5, 4)
    got = graph.evaluate([x, scale])
    assert_close(got.outputs[0], model(x, scale=scale)["y"])
    assert_close(got.weights["seen"], model.seen)


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False))
    model[1].weight = model[0].weight
    (weight,) = fxkiln.capture(model, (torch.tensor([1]),)).signature.weights
    assert {weight.name, *weight.aliases} == {"0.weight", "1.weight"}


def test_a_decision_on_a_size_becomes_a_constraint():
    def function(x):
        return x.sin() if x.shape[0] % 2 else x.cos()

    module = fxkiln.compile(function, (randn(3),), dynamic_shapes=({0: Dim("n")},))
    torch.testing.assert_close(module(torch.ones(5)), torch.ones(5).sin())
    with pytest.raises(fxkiln.CallError, match="n % 2"):
        module(torch.ones(4))


@pytest.mark.parametrize("example", [1, 3])
def test_size_one_is_allowed_only_if_the_model_treats_it_alike(example):
    def alike(x, causal=False):
        return x.cumsum(0) if x.shape[0] > 1 and causal else x.softmax(0)

    def special(x):
        return x.cumsum(0) if x.shape[0] > 1 else -x

    shapes = ({0: Dim("n")},)
    graphs = {
        f.__name__: fxkiln.capture(f, (randn(example),), dynamic_shapes=shapes) for f in (alike, special)
    }
    module = fxkiln.compile(graphs)
    for size in (1, 4):
        torch.testing.assert_close(module["alike"](torch.ones(size)), torch.ones(size) / size)
    assert module["special"](torch.ones(2)).tolist() == [1, 2]
    with pytest.raises(fxkiln.CallError):
        module["special"](torch.ones(1))


def test_capture_leaves_the_model_as_it_was():
    def forward(self, x):
        self.total += x
        self.latest = x
        self.history.append(x)
        return self.total * 2

    model = Holding(forward, total=torch.zeros(2))
    model.history = []
    graph = fxkiln.capture(model, (torch.ones(2),))
    assert model.total.tolist() == [0, 0]
    assert model.history == []
    assert not hasattr(model, "latest")
    assert "latest" in graph.notes[0]


def _recurrence(self, x):
    self.state = x if self.state is None else self.state + x
    return self.state * 2


def _first_input(self, x):
    self.state = x if self.state is None else self.state
    return x - self.state


def _counter(self, x):
    self.state = (self.state or 0) + 1
    return x * self.state


@pytest.mark.parametrize("forward", [_recurrence, _first_input, _counter])
def test_state_in_python_attributes_is_refused(forward):
    model = Holding(forward)
    model.state = None
    with pytest.raises(fxkiln.CaptureError, match=r"(?s)attributes \(state\).*register_buffer"):
        fxkiln.capture(model, (randn(2),))
    assert model.state is None


def test_a_buffer_that_grows_is_refused():
    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.sum()

    with pytest.raises(fxkiln.CaptureError, match=r"(?s)\(seen\).*fixed shape"):
        fxkiln.capture(Holding(forward, seen=torch.zeros(1)), (randn(2),))


@pytest.mark.parametrize("steps", [False, True])
def test_training_inside_forward_is_refused(steps):
    def forward(self, x):
        with torch.enable_grad():
            loss = self.layer(x).tanh().sum()
            loss.backward()
        if steps:
            optimizer.step()
        return loss.detach()

    model = Holding(forward, layer=nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(fxkiln.CaptureError, match=r"fxkiln\.compile_step"):
        fxkiln.capture(model, (randn(2),))


def test_every_unsupported_operation_is_named_with_its_line():
    def function(x):
        factors, pivots, _ = torch.linalg.ldl_factor_ex(x)
        return torch.linalg.ldl_solve(factors, pivots, x)

    with pytest.raises(fxkiln.UnsupportedOpError) as caught:
        fxkiln.compile(function, (randn(3, 3),))
    first, second = caught.value.ops
    assert "ldl_factor" in first.name
    assert "ldl_solve" in second.name
    assert f"test_capture.py:{function.__code__.co_firstlineno + 1}" in first.location


@pytest.mark.parametrize(
    ("model", "args", "shapes", "message"),
    [
        (3, (), None, "expected a module"),
        (torch.neg, randn(2), None, "must be a tuple"),
        (lambda x: x, (randn(2), randn(2)), None, "do not fit the model"),
        (lambda x: x, (object(),), None, "argument x is a object"),
        (lambda x: x, (randn(2).to_sparse(),), None, "sparse"),
        (lambda x: x, (randn(2),), {"y": {0: Dim("n")}}, "the arguments there are"),
        (lambda x: x, (randn(2),), ({1: Dim("n")},), "names dimension 1"),
        (lambda x: x, (randn(9),), ({0: Dim("n", max=4)},), r"x.shape\[0\] is 9, which does not fit"),
        (
            lambda x: x if x.sum() > 0 else -x,
            (randn(2),),
            None,
            r"(?s)depends on tensor values\n  at \S+test_capture.py:.*torch.where",
        ),
        (lambda x: torch.fft.rfft(x).abs(), (randn(3),), ({0: Dim("n")},), "holds only where it is 3"),
        (
            lambda rows: list(rows),
            (randn(2),),
            ({0: Dim("n")},),
            r"(?s)rows.shape.0. is.*list.rows.*Dim.AUTO",
        ),
        (lambda a, b: a + b, (randn(2), randn(3)), [{0: Dim.DYNAMIC}] * 2, r"a.shape.0.*b.shape.0."),
        (lambda x: x.numpy(), (randn(2),), None, "such as NumPy"),
        (lambda x: x, (np.array(["a"]),), None, "argument x holds <U1"),
        (nn.LazyLinear(2), (randn(2),), None, "call the model once"),
        (nn.ReLU, (randn(2),), None, "is a class"),
        (lambda x: object(), (randn(2),), None, "returns a object"),
    ],
)
def test_bad_requests_are_explained(model, args, shapes, message, capfd):
    with pytest.raises(fxkiln.CaptureError, match=message):
        fxkiln.capture(model, args, dynamic_shapes=shapes)
    assert capfd.readouterr() == ("", "")


def test_a_live_model_may_unroll_further_than_a_dump(monkeypatch):
    monkeypatch.setattr("fxkiln._decompose.bounds._STEPS", 100)
    graph = fxkiln.capture(torch.nn.RNN(2, 2), (torch.ones(60, 2),))
    assert graph.signature.outputs[0].type.shape == (60, 2)


def test_a_field_that_is_set_late_keeps_its_position():
    outputs = pytest.importorskip("transformers.modeling_outputs")

    def model(x):
        result = outputs.BaseModelOutputWithPooling(last_hidden_state=x + 1, hidden_states=(x * 2,))
        result.pooler_output = x.sum(0)
        return result

    x = randn(3, 2)
    assert list(fxkiln.compile(model, (x,))(x)) == ["last_hidden_state", "hidden_states", "pooler_output"]
