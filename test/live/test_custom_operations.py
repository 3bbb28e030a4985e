"""Operations of other libraries compile from their Python bodies, or from a registered decomposition."""

import ctypes
import itertools

import pytest
import torch
from torch import Tensor
from torch.export import Dim
from torch.library import custom_op

import fxkiln
from fxkiln._decompose import custom

ops = torch.ops.fxkiln_test


@pytest.fixture(autouse=True)
def no_registered_decompositions():
    yield
    custom.REGISTERED.clear()


def defined(name, body):
    op = custom_op(
        f"fxkiln_test::{name}", body, mutates_args=(), schema="(Tensor x, float gain=2.0) -> Tensor"
    )
    op.register_fake(lambda x, gain=2.0: torch.empty_like(x))
    return op


def through_a_pointer(x, gain=2.0):
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result * gain


calls = itertools.count()
swish = defined("swish", lambda x, gain=2.0: x * (gain * x).sigmoid())
in_numpy = defined("in_numpy", lambda x, gain=2.0: torch.from_numpy(x.numpy() * gain))
UNTRACEABLE = {
    "cannot be traced": in_numpy,
    "data pointer": defined("native", through_a_pointer),
    "decision from tensor values": defined("deciding", lambda x, gain=2.0: x * (gain if x.sum() > 0 else 1)),
    "something else at each call": defined("counting", lambda x, gain=2.0: x + next(calls)),
    r"gives torch.float64 \[3\], not torch.float32": defined("lying", lambda x, gain=2.0: x.double()),
}


@custom_op("fxkiln_test::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> None:
    total.add_(swish(x).sum(0))


@custom_op("fxkiln_test::without_a_fake", mutates_args=())
def without_a_fake(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.sin(), x.amax(0)


library = torch.library.Library("fxkiln_test", "FRAGMENT")
library.define("by_library(Tensor x, *, int times) -> Tensor")
library.impl("by_library", lambda x, *, times: x.repeat(times, 1), "CPU")
library.impl("by_library", lambda x, *, times: x.new_empty(times * x.shape[0], x.shape[1]), "Meta")


def test_python_bodies_are_compiled(matches_eager):
    def model(x, total):
        accumulate(total, x)
        return swish(x, 3.0), without_a_fake(x), ops.by_library(x, times=2)

    later = [(torch.randn(9, 3), torch.ones(3))]
    matches_eager(model, torch.randn(4, 3), torch.ones(3), also=later, dynamic_shapes=({0: Dim("n")}, {}))


def test_a_functional_program_that_mutates_through_one(assert_close):
    class Model(torch.nn.Module):
        def forward(self, x, total):
            accumulate(total[1:], x)
            return total * 2

    x, mine, theirs = torch.randn(4, 3), torch.ones(4), torch.ones(4)
    run = fxkiln.compile(torch.export.export(Model(), (x, mine)).run_decompositions({}))
    assert_close((run(x, mine), mine), (Model()(x, theirs), theirs))


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_the_refusal_says_why_and_what_to_do(reason):
    with pytest.raises(
        fxkiln.UnsupportedOpError, match=f"{reason}.*register_decomposition\\(torch.ops.fxkiln_test"
    ):
        fxkiln.compile(lambda x: UNTRACEABLE[reason](x), (torch.ones(3),))


def test_a_body_may_take_a_size_from_data(matches_eager):
    positive = defined("positive", lambda x, gain=2.0: x * x[x > 0].cumsum(0).sum())
    matches_eager(lambda x: positive(x), torch.randn(9), also=[(torch.zeros(9),)])


@pytest.mark.parametrize("op", [in_numpy, ops.in_numpy, ops.in_numpy.default])
def test_a_registered_decomposition_serves_models_and_dumps(op, matches_eager, tmp_path):
    dump = tmp_path / "dump.txt"
    dump.write_text(
        'def forward(self, x: "f32[3]"):\n    y = torch.ops.fxkiln_test.in_numpy.default(x)\n    return y'
    )
    with pytest.raises(fxkiln.UnsupportedOpError, match="register_decomposition"):
        fxkiln.read(dump)
    fxkiln.register_decomposition(op)(lambda x, gain: x * gain)
    matches_eager(lambda x: in_numpy(x), torch.randn(3))
    assert fxkiln.compile(dump)(torch.ones(3)).tolist() == [2, 2, 2]


def test_a_decomposition_may_replace_fxkilns_and_call_it():
    fxkiln.register_decomposition(torch.ops.aten.sqrt.default)(lambda x: x.abs().sqrt())
    assert fxkiln.compile(torch.sqrt, (torch.ones(1),))(torch.tensor([-4.0])) == 2


def test_only_an_operation_takes_a_decomposition():
    with pytest.raises(fxkiln.UsageError, match="expected an operation"):
        fxkiln.register_decomposition(torch.sin)
