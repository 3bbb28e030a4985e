"""Arguments and results of a call: kinds, layouts, structure and refusals."""

import collections
import dataclasses
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import fxkiln
from fxkiln._base import dtypes
from fxkiln._base.signature import Tree
from fxkiln._runtime import trees
from fxkiln._runtime.tensors import as_array

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    content: torch.Tensor


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def misaligned(array, offset):
    """A copy that starts `offset` bytes after a 64-byte boundary."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


@pytest.fixture(scope="module")
def affine():
    def affine(x, y):
        return x @ y + 1

    return fxkiln.compile(affine, (torch.zeros(5, 37), torch.zeros(37, 35)), threads=2)


@pytest.fixture(scope="module")
def accumulate():
    def accumulate(total, step):
        return total.add_(step), step * 2

    return fxkiln.compile(accumulate, (torch.zeros(4, 3), torch.zeros(4, 3)))


X = np.random.default_rng(0).standard_normal((5, 37), np.float32)
Y = np.random.default_rng(1).standard_normal((37, 35), np.float32)

LAYOUTS = {
    "numpy": (lambda a: a, np.ndarray),
    "fortran": (np.asfortranarray, np.ndarray),
    "reversed": (lambda a: a[::-1].copy()[::-1], np.ndarray),
    "element-aligned": (lambda a: misaligned(a, 4), np.ndarray),
    "unaligned": (lambda a: misaligned(a, 1), np.ndarray),
    "big-endian": (lambda a: a.astype(">f4"), np.ndarray),
    "read-only": (read_only, np.ndarray),
    "dlpack": (OnlyDLPack, np.ndarray),
    "torch": (torch.from_numpy, torch.Tensor),
    "parameter": (lambda a: torch.nn.Parameter(torch.from_numpy(a)), torch.Tensor),
    "transposed": (lambda a: torch.from_numpy(a.T.copy()).T, torch.Tensor),
    "lazily negated": (lambda a: torch._neg_view(torch.from_numpy(-a)), torch.Tensor),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_result_in_the_callers_kind(affine, assert_close, layout):
    convert, kind = LAYOUTS[layout]
    for scale in (1, 2):
        result = affine(convert(X * scale), convert(Y))
        assert type(result) is kind
        assert_close(result, X * scale @ Y + 1)


def test_device_tensors_give_device_tensors(affine, assert_close):
    result = affine(affine.to_device(X), Y)
    assert isinstance(result, fxkiln.DeviceTensor)
    assert (result.shape, result.dtype, result.device) == ((5, 35), np.float32, "cpu")
    for copy in (result.numpy(), np.asarray(result), torch.from_dlpack(result)):
        assert_close(copy, X @ Y + 1)


def test_arguments_by_name(affine, assert_close):
    assert_close(affine(y=Y, x=X), X @ Y + 1)
    assert_close(affine(X, y=Y), X @ Y + 1)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_results_are_writable_and_outlive_later_calls_and_the_module(convert, threads):
    # The second result is large enough to come from the device's pool.
    module = fxkiln.compile(lambda x: (x[:4] + 1, x + 1), (torch.zeros(256, 256),), threads=threads)
    rows = [[y[3] for y in module(convert(np.full((256, 256), n, np.float32)))] for n in range(8)]
    for row in rows[0]:
        row += 100
    del module
    gc.collect()
    assert [(small[0], large[0]) for small, large in rows] == [(n, n) for n in (101, 2, 3, 4, 5, 6, 7, 8)]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "missing y"),
        ((X, Y, Y), {}, "expected 2 arguments"),
        ((X, Y), {"x": X}, "'x' is given twice"),
        ((X,), {"z": Y}, "unknown argument 'z'"),
        ((X.astype(np.float64), Y), {}, r"x: expected f32\[5, 37\], got f64\[5, 37\]"),
        ((X, torch.zeros(35, 37)), {}, r"y: expected f32\[37, 35\], got f32\[35, 37\]"),
        ((X[0], Y), {}, r"got f32\[37\]"),
        ((X.astype(np.complex64), Y), {}, "got complex64"),
        ((X.tolist(), Y), {}, "x is f32.*got list"),
        ((None, Y), {}, "got NoneType"),
        ((np.ma.masked_array(X), Y), {}, "masked"),
        ((torch.zeros(5, 37).to_sparse(), Y), {}, "x is f32"),
        ((torch.zeros(5, 37, device="meta"), Y), {}, "x: the tensor is on meta"),
    ],
)
def test_a_bad_call_names_the_argument(affine, assert_close, args, kwargs, message):
    affine(torch.from_numpy(X), torch.from_numpy(Y))
    with pytest.raises(fxkiln.CallError, match=message):
        affine(*args, **kwargs)
    assert_close(affine(X, Y), X @ Y + 1)


def test_the_same_memory_under_another_shape_is_refused(affine):
    affine(X, Y)
    with pytest.raises(fxkiln.CallError, match=r"got f32\[37, 5\]"):
        affine(X.reshape(37, 5), Y)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_repeated_call_sees_new_values_and_layouts_at_the_same_address(convert):
    module = fxkiln.compile(lambda x: x * 2, (torch.zeros(3, 3),))
    array = np.arange(9, dtype=np.float32).reshape(3, 3)
    for view in (array, array, array, array.T, array, array.T, array.T):
        array += 1
        np.testing.assert_array_equal(module(convert(view)), view * 2)
    with pytest.raises(fxkiln.CallError, match=r"got i32\[3, 3\]"):
        module(convert(array.view(np.int32)))


def test_a_refused_call_is_refused_again(lookup):
    ids, total = np.array([1, 2, 3]), np.zeros((3, 4), np.float32)
    for _ in range(2):
        lookup(ids, total)
    for _ in range(2):
        with pytest.raises(fxkiln.CallError, match="must be"):
            lookup(ids[:2], total)
    total.flags.writeable = False
    with pytest.raises(fxkiln.CallError, match="cannot be written"):
        lookup(ids, total)


def test_an_unused_input_gives_its_sizes_and_a_returned_input_is_a_copy():
    example, rows = (torch.zeros(5), torch.ones(2), torch.ones(9, 9)), torch.export.Dim("rows")
    module = fxkiln.compile(
        lambda x, y, unused: (y, y + x.shape[0]), example, dynamic_shapes=({0: rows}, None, None)
    )
    y = torch.ones(2)
    for x, unused in [(torch.zeros(7), example[2]), (np.zeros(9, "f"), None), (torch.zeros(8)[::2], None)]:
        same, shifted = module(x, y, unused)
        assert (same.tolist(), shifted.tolist()) == ([1, 1], [len(x) + 1] * 2)
        assert same.data_ptr() != y.data_ptr()
    with pytest.raises(fxkiln.CallError, match=r"unused: expected f32\[9, 9\]"):
        module(y, y, y)


def test_every_dtype_keeps_its_type_and_values():
    arrays = [np.array([0, 1, 100]).astype(dtype) for dtype in dtypes.NUMPY.values()]
    arrays[list(dtypes.NUMPY).index("u8")][2] = 200
    tensors = [torch.tensor(a.tolist(), dtype=getattr(torch, a.dtype.name)) for a in arrays]
    module = fxkiln.compile(lambda items: [torch.cat([item, item]) for item in items], (tensors,))
    for given in (arrays, arrays, tensors, tensors):
        for got, array in zip(module(given), arrays, strict=True):
            assert as_array(got).dtype == array.dtype
            assert got.tolist() == array.tolist() * 2
    assert module(arrays)[list(dtypes.NUMPY).index("bf16")].dtype == ml_dtypes.bfloat16


def test_empty_and_0d_tensors():
    module = fxkiln.compile(lambda e, s: (e * 2, e.sum() + s), (torch.zeros(0, 3), torch.tensor(1.0)))
    for scalar in (np.array(2.5, np.float32), np.float32(2.5), 2.5):
        empty, total = module(np.zeros((0, 3), np.float32), scalar)
        assert (empty.shape, total.shape, total) == ((0, 3), (), 2.5)


def test_nested_arguments_and_results_and_constants():
    def function(pair, options, scale, mode):
        return {"pair": Pair(pair[0] * scale, pair[1] + options["shift"]), "rest": [None, 3]}

    x = torch.ones(2)
    module = fxkiln.compile(function, ((x, x + 1), {"shift": x + 2}, 2.0, "fast"))
    result = module([x, x], {"shift": x}, 2.0, mode="fast")
    assert isinstance(result["pair"], Pair)
    assert [part.tolist() for part in result["pair"]] == [[2, 2], [2, 2]]
    assert result["rest"] == [None, 3]
    with pytest.raises(fxkiln.CallError, match="mode was fixed at 'fast'"):
        module((x, x), {"shift": x}, 2.0, "slow")
    with pytest.raises(fxkiln.CallError, match="pair: expected 2 items"):
        module((x,), {"shift": x}, 2.0, "fast")
    with pytest.raises(fxkiln.CallError, match=r"options: expected the keys \['shift'\]"):
        module((x, x), {"shift": x, "extra": x}, 2.0, "fast")


def test_a_result_class_is_used_if_imported_and_never_imported():
    assert trees.build(Tree("object", (Tree(),), ("content",), f"{__name__}:Box"), iter([1])) == Box(1)
    record = trees.build(Tree("object", (Tree(), Tree()), ("a", "b"), "not_imported:Output"), iter([1, 2]))
    assert (record.a, record["b"], record[0], record[-1]) == (1, 2, 1, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((4, 3), np.float32),
        lambda: np.zeros((4, 6), np.float32)[:, ::2],
        lambda: misaligned(np.zeros((4, 3), np.float32), 2),
        lambda: torch.zeros(4, 3),
        lambda: torch.zeros(3, 4).T,
    ],
)
def test_a_mutated_input_is_updated_in_place_and_returned_itself(accumulate, make):
    total, step = make(), np.arange(12, dtype=np.float32).reshape(4, 3)
    for count in (1, 2, 3):
        assert accumulate(total, step)[0] is total
        np.testing.assert_array_equal(np.asarray(total), step * count)


def test_autograd_sees_an_update(accumulate):
    weight, total = torch.ones(4, 3, requires_grad=True), torch.ones(4, 3)
    loss = (weight * total).sum()
    accumulate(total, torch.ones(4, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mutated_input_must_be_writable_and_apart_from_the_others(accumulate):
    memory = np.ones((5, 3), np.float32)
    for total, step, message in [
        (memory[:4], memory[:4], "total is updated in place and shares memory with step"),
        (memory[:4], memory[1:], "shares memory"),
        (memory[:4], memory[4:0:-1], "shares memory"),
        (read_only(memory[:4]), memory[:4], "cannot be written"),
        (torch.ones(3).expand(4, 3), memory[:4], "several of its elements share memory"),
    ]:
        with pytest.raises(fxkiln.CallError, match=message):
            accumulate(total, step)
    assert (memory == 1).all()

    interleaved = np.ones((4, 6), np.float32)
    accumulate(interleaved[:, ::2], interleaved[:, 1::2])
    assert interleaved[0].tolist() == [2, 1] * 3


def test_entry_points_share_weights_and_state():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
            self.register_buffer("total", torch.zeros(2))
            self.adds = True

        def forward(self, x):
            return self.total.add_(x * self.scale).sum() if self.adds else self.total * self.scale + x

    model, x = Counter(), torch.ones(2)
    add = fxkiln.capture(model, (x,))
    model.adds = False
    module = fxkiln.compile({"add": add, "peek": fxkiln.capture(model, (x,))})
    assert module.entry_points == ("add", "peek")
    assert [module["add"](x).item() for _ in range(2)] == [5, 10]
    assert module["peek"](x).tolist() == [9, 19]
    with pytest.raises(fxkiln.CallError, match="one of add, peek"):
        module(x)

    other = Counter()
    other.scale.data += 1
    with pytest.raises(fxkiln.UsageError, match="entry point other has other values for scale"):
        fxkiln.compile({"add": add, "other": fxkiln.capture(other, (x,))})


def test_state_can_be_read_set_and_reset(lookup):
    def call():
        lookup(np.array([1, 2]), np.zeros((2, 4), np.float32))

    call()
    before = lookup.get_state()
    call()
    assert (before["calls"], lookup.get_state()["calls"]) == (1, 2)
    lookup.set_state({"calls": torch.tensor(40)})
    call()
    for bad in ({"calls": np.float32(1)}, {"calls": 7, "table.weight": 0}):
        with pytest.raises(fxkiln.LoadError):
            lookup.set_state(bad)
    assert lookup.get_state()["calls"] == 41
    lookup.reset_state()
    assert lookup.get_state()["calls"] == 0


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(fxkiln.ReadError("bad", source="a.txt", line=3)))
    assert (type(error), str(error), error.line) == (fxkiln.ReadError, "a.txt:3: bad", 3)


def test_irees_own_flags_are_read_from_the_environment(run_python):
    code = "import fxkiln\ntry: fxkiln.load\nexcept RuntimeError as error: print(error)"
    assert "no_such_flag" in run_python(code, env={"IREE_PY_RUNTIME_FLAGS": "--no_such_flag=1"})
