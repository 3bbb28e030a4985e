"""Runs a few lines of PTX as a kernel."""

import numpy as np
import pytest
from cuda_double import driver_calls

KERNEL = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry test(.param .u64 first, .param .u64 second)
{{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<9>, %thread, %block, %slot;
    .reg .b64 %d<4>, %x, %y, %own_x, %own_y;
    .shared .align 16 .b8 tile[4096];
    ld.param.u64 %x, [first];
    ld.param.u64 %y, [second];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %own_x, %thread, 4, %x;
    mad.wide.u32 %own_y, %thread, 4, %y;
    mad.lo.u32 %slot, %thread, 4, tile;
    {}
    ret;
}}
"""


@pytest.fixture
def context(cuda):
    with driver_calls.context_of(0):
        yield


@pytest.fixture
def kernel_of(context):
    """In the body, %x and %y are the arguments; %own_x, %own_y and %slot are the thread's word of each
    and of shared memory."""
    return lambda body: driver_calls.load_kernel(KERNEL.format(body), "test")


@pytest.fixture
def run(kernel_of):
    """Runs a body with `x`, by default the numbers up to 64, and 64 words of zeros as `y`. Returns `y`."""

    def run_body(body, x=None, blocks=1, threads=32):
        x, y = np.arange(64, dtype=np.int32) if x is None else x, np.zeros(64, np.int32)
        pointers = [driver_calls.upload(array) for array in (x, y)]
        driver_calls.launch(kernel_of(body), pointers, (blocks, 1), threads)
        return driver_calls.download(pointers[1], y)

    return run_body
