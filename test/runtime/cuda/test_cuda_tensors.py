"""Tensors that come from other libraries on CUDA, and go to them."""

import gc

import cuda_double
import ml_dtypes
import numpy as np
import pytest
import torch
from cuda_tensors import Foreign, consume, read

import fxkiln


@pytest.mark.parametrize("size", [3, 1 << 15, 3 << 20])
def test_a_result_of_any_size_leaves_by_dlpack(add_one, size):
    module, x = add_one.load(), np.arange(size, dtype=np.float32)
    _capsule, contents = consume(module(module.to_device(x)))
    gc.collect()
    module(module.to_device(-x))
    assert np.array_equal(contents(), x + 1)


def test_dlpack_can_ask_for_a_copy(add_one):
    tensor = add_one.load().to_device(np.arange(4, dtype=np.uint8))
    assert np.from_dlpack(tensor, device="cpu").tolist() == [0, 1, 2, 3]
    with pytest.raises(BufferError, match="is on cuda:0"):
        tensor.__dlpack__(dl_device=(2, 1))


@pytest.mark.parametrize("extra_kernels", [0, 4])
def test_tensors_of_any_length_come_and_go(cuda, extra_kernels, assert_close):
    def program(mask, scale, halves, counts):
        counts.add_(1)
        mixed = torch.where(mask, scale.float(), halves.float().sum())
        for _ in range(extra_kernels):
            mixed = mixed.cumsum(1) / 77
        return mixed, ~mask, halves * 2

    mask, halves = np.arange(77)[None] % 3 == 0, np.array([1, 2, 3], np.float16)
    arrays = mask, np.array(1.5, ml_dtypes.bfloat16), halves, np.arange(5, dtype=np.int8)
    tensors = torch.tensor(mask), torch.tensor(1.5).bfloat16(), torch.tensor(halves), torch.arange(5).char()
    module = fxkiln.compile(program, tensors, target=cuda)
    given = [Foreign(array) for array in arrays]
    for _ in range(3):
        got = module(*given)
        assert_close(tuple(consume(tensor)[1]() for tensor in got), program(*tensors))
        assert_close(given[3].whole(), tensors[3])


def test_the_last_elements_of_a_large_tensor(cuda):
    """It is too large to pass through padded memory."""
    x = np.arange(2**21 + 3, dtype=np.float32)
    module = fxkiln.compile(lambda x: x[-3:].sum(), (torch.tensor(x),), target=cuda)
    assert consume(module(Foreign(x)))[1]() == x[-3:].sum()


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:3, :4],
        lambda a: a[:4, :3].T,
        lambda a: a[::-2, 1:5],
        lambda a: a.ravel()[1:13].reshape(3, 4),
    ],
)
def test_strided_and_misaligned_tensors_are_read_and_updated(
    lookup_for_cuda, make_lookup, view, assert_close
):
    whole, ids = np.arange(36, dtype=np.float32).reshape(6, 6), np.array([3, 0, 7])
    total = Foreign(whole, view)
    rows = lookup_for_cuda.load()(Foreign(ids), total)
    want = make_lookup()(torch.tensor(ids), torch.zeros(3, 4)).detach().numpy()
    view(whole)[:] += want
    assert_close((rows.numpy(), total.whole()), (want, whole))


def test_foreign_tensors_are_checked(lookup_for_cuda, cuda):
    module, ids = lookup_for_cuda.load(), np.array([3, 0])
    with pytest.raises(fxkiln.CallError, match=r"total: expected f32\[rows, 4\], got f16\[2, 4\]"):
        module(ids, Foreign(np.zeros((2, 4), np.float16)))
    with pytest.raises(fxkiln.CallError, match="several of its elements share memory"):
        module(ids, Foreign(np.zeros(4, np.float32), lambda row: np.broadcast_to(row, (2, 4))))
    add = fxkiln.compile(lambda x, y: x.add_(y), (torch.ones(4), torch.ones(4)), target=cuda)
    x = Foreign(np.ones(4, np.float32))
    with pytest.raises(fxkiln.CallError, match="shares memory"):
        add(x, x)


def test_torch_tensors_stay_on_cuda(dynamic_transformer, transformer, monkeypatch, assert_close):
    """A CPU build of torch can hold a CUDA tensor, though it can compute nothing with one."""
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    ids = torch.randint(20, (2, 600))
    result = dynamic_transformer.load()(torch.from_dlpack(Foreign(ids).__dlpack__()))
    assert (type(result), str(result.device), result.nbytes > 128 << 10) == (torch.Tensor, "cuda:0", True)
    assert_close(read(result.data_ptr(), result.shape, np.float32), transformer(ids))


def test_memory_that_was_shared_is_reused_only_after_a_wait(add_one):
    module = add_one.load()
    x = module.to_device(np.ones(8, np.float32))
    consume(module(x))
    with cuda_double.counting() as counts:
        module(x), module(x)
    assert counts["cuStreamSynchronize"] == 1
