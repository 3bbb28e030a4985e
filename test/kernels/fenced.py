"""Tensors that touch a page which cannot be read, so that a kernel which strays from one crashes."""

import ctypes
import mmap

import torch

_PROT_NONE = 0
_libc = ctypes.CDLL(None, use_errno=True)


def fenced(x, at_end=True):
    """A copy of `x` that ends at such a page, or else starts just after one."""
    if not x.numel():
        return x
    inside = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for offset in (0, mmap.PAGESIZE + inside):
        if _libc.mprotect(ctypes.c_void_p(memory.data_ptr() + offset), mmap.PAGESIZE, _PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    start = mmap.PAGESIZE + (inside - x.nbytes) * at_end
    return memory[start : start + x.nbytes].view(x.dtype).view(x.shape).copy_(x)
