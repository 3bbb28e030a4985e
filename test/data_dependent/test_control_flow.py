"""Branches and loops."""

import signal

import pytest
import torch
from data_cases import FLOW, SIZES, matrices
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import fxkiln


def test_some_cases(check_calls):
    check_calls({name: FLOW[name] for name in ("division", "running")}, threads=2)


@pytest.mark.slow
def test_every_case(check_calls, each_target):
    check_calls(FLOW, each_target)


class Recurrence(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        def step(state, row):
            state = (self.layer(state) + row).tanh()
            return state, state * 2

        return scan(step, x[0].clone(), x)


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 100, 600])
def test_a_scan_of_any_length(width, each_target, matches_eager):
    """On a CPU, one thread runs these, then several, then the host. 300 steps take two calls of a body."""
    lengths = (6, 1, 300 if each_target == "cpu" or width == 8 else 20)
    calls = [(torch.randn(length, 20, width),) for length in lengths]
    sizes = ({0: Dim("steps")},)
    run = matches_eager(
        Recurrence(width), *calls[0], also=calls[1:], dynamic_shapes=sizes, target=each_target
    )
    kinds = [dispatch.kind for dispatch in run.report.dispatches if not dispatch.at_load]
    assert ("loop" in kinds) == (each_target == "cpu" and width < 600)


@pytest.mark.slow
def test_a_guard_inside_a_loop(each_target):
    def gathered(x, index):
        return map_rows(lambda i: x[i], index)

    x, index = torch.randn(5, 3), torch.randint(5, (9, 2))
    run = fxkiln.compile(gathered, (x, index), target=each_target)
    with pytest.raises(fxkiln.CallError, match="index out of range"):
        run(x, index.index_fill(0, torch.tensor(4), 5))
    assert torch.equal(run(x, index), x[index])


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(t, marks=pytest.mark.slow) for t in ("cuda", "vulkan"))]
)
def test_ctrl_c_stops_an_endless_loop(target, request):
    def halved(x, limit):
        x.copy_(while_loop(lambda y: y.sum() > limit, lambda y: (y / 2,), (x.clone(),))[0])

    target, x = target if target == "cpu" else request.getfixturevalue(target), torch.ones(4)
    run = fxkiln.compile(halved, (x, torch.tensor(1.0)), target=target)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            run(x, torch.tensor(-1.0))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert x.tolist() == [1] * 4
    run(x, torch.tensor(1.0))
    assert x.tolist() == [0.25] * 4


@pytest.mark.slow
def test_random_numbers_in_a_loop():
    def noisy(x):
        return map_rows(lambda row: torch.rand_like(row), x)

    x = torch.ones(6, 4)
    assert fxkiln.compile(noisy, (x,))(x).unique().numel() == 24
    with pytest.raises(fxkiln.UnsupportedOpError, match="random numbers in a loop"):
        fxkiln.capture(noisy, (x,), dynamic_shapes=({0: Dim("n")},))


ASSOCIATIVE = """
class GraphModule(torch.nn.Module):
    def forward(self, x: "f32[s0, 4]"):
        combine = self.combine
        result = torch.ops.higher_order.associative_scan(combine, [x], ())
        getitem: "f32[s0, 4]" = result[0]
        return (getitem,)

    class combine(torch.nn.Module):
        def forward(self, a: "f32[4]", b: "f32[4]"):
            maximum: "f32[4]" = torch.ops.aten.maximum.default(a, b)
            return [maximum]
"""


def test_associative_scan_in_a_dump(tmp_path):
    (tmp_path / "dump.txt").write_text(ASSOCIATIVE)
    run = fxkiln.compile(tmp_path / "dump.txt")
    for x in (matrices()[0][0], torch.randn(1, 4)):
        assert torch.equal(run(x)[0], x.cummax(0).values)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SIZES, *FLOW])
def test_dumps_of_every_case(name, tmp_path, assert_close):
    function, calls = (SIZES | FLOW)[name]

    class Model(nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    exported = torch.export.export(Model(), calls[0], strict=False)
    (tmp_path / "dump.txt").write_text(exported.graph_module.print_readable(print_output=False))
    specs = exported.graph_signature.input_specs
    lifted = [exported.constants[spec.target] for spec in specs if spec.target]
    graph = fxkiln.read(tmp_path / "dump.txt")
    for call in ((*lifted, *each) for each in calls):
        want = list(exported.graph_module(*call))
        assert_close(graph.evaluate(call).outputs, graph.reference(call).outputs)
        assert_close(graph.reference(call).outputs, want)


def test_a_large_tensor_that_a_branch_passes_on_is_not_overwritten_by_the_next_call(assert_close):
    def program(x):
        y = x.sin()
        kept = y[y > 2]  # Of no elements, and handed from one function to the next.
        return torch.cond(x[0] > 0, lambda y: y.clone(), lambda y: y * 2, (y,)), kept.cos()[kept < 3]

    inputs = [sign * torch.rand(50_000) for sign in (1, -1, 1)]
    run = fxkiln.compile(program, (inputs[0],))
    assert_close([run(x) for x in inputs], [program(x) for x in inputs])
