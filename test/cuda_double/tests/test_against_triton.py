"""An outside witness: Triton's PTX is right on real GPUs.

If the double had a fragment layout, a descriptor or a swizzle wrong, these products would be wrong.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from cuda_double import DriverError
from cuda_double.driver_calls import call, download, launch, load_kernel, upload

MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_BYTES = 8, 96 << 10


def check_product(ptx, form, bits):
    a, b = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(f"float{bits}")
    result = np.zeros(a.shape, np.float32)
    pointers = [upload(array) for array in (a, b, result, result, result)]  # The last two are scratch.
    kernel = load_kernel(ptx, "product")
    call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_BYTES)
    launch(kernel, pointers, (4, 4), 128, SHARED_BYTES)
    a, b = {"transposed": (a.T, b.T), "registers": (a + a, b)}.get(form, (a, b))
    want = a.astype(float) @ b.astype(float)
    tolerance = 2e-3 if bits == 32 else 1e-5  # An f32 product is done in TF32.
    assert np.abs(download(pointers[2], result) - want).max() < tolerance * np.abs(want).max()


def test_a_stored_product_with_wgmma_tensor_maps_and_mbarriers(context):
    check_product((Path(__file__).parent / "Inputs/tma_product.ptx").read_text(), "tma", 16)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("form", "depth", "bits"),
    [("plain", 64, 16), ("transposed", 32, 16), ("plain", 32, 32), ("registers", 16, 16)],
)
def test_a_product_compiled_now(context, form, depth, bits, arch):
    pytest.importorskip("triton", reason="pip install --no-deps triton")
    from triton_products import ptx_of

    check_product(ptx_of(form, depth, bits, arch), form, bits)


@pytest.mark.parametrize(
    ("omitted", "message"),
    [
        ("wgmma.wait_group", "before the wgmma"),
        ("fence.proxy.tensormap", "uses a tensor map with no proxy fence"),
        ("mbarrier.try_wait|bra.uni waitLoop", "before the mbarrier phase"),
    ],
)
def test_the_stored_product_needs_each_wait_and_fence(context, omitted, message):
    lines = (Path(__file__).parent / "Inputs/tma_product.ptx").read_text().splitlines()
    with pytest.raises(DriverError, match=message):
        check_product("\n".join(line for line in lines if not re.search(omitted, line)), "tma", 16)
