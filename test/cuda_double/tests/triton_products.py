"""Products as Triton compiles them, which it does without a device. Run it to write Inputs/ again."""

from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def product(a, b, out, N: tl.constexpr, K: tl.constexpr, FORM: tl.constexpr):
    row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
    m, n, k = row + tl.arange(0, 64), column + tl.arange(0, 64), tl.arange(0, K)
    total = tl.zeros((64, 64), tl.float32)
    if FORM == "tma":
        left = tl.make_tensor_descriptor(a, [N, N], [N, 1], [64, K])
        right = tl.make_tensor_descriptor(b, [N, N], [N, 1], [K, 64])
    for first in range(0, N, K):
        if FORM == "tma":
            x, y = left.load([row, first]), right.load([first, column])
        elif FORM == "transposed":
            x = tl.load(a + m[:, None] + (first + k)[None, :] * N)
            y = tl.load(b + (first + k)[:, None] + n[None, :] * N)
        else:
            x = tl.load(a + m[:, None] * N + (first + k)[None, :])
            y = tl.load(b + (first + k)[:, None] * N + n[None, :])
        total = tl.dot(x + x if FORM == "registers" else x, y, total)
    tl.store(out + m[:, None] * N + n[None, :], total)


def ptx_of(form: str, depth: int, bits: int, arch: int) -> str:
    """For matrices of 256 by 256, and blocks of 128 threads."""
    constants = {"N": 256, "K": depth, "FORM": form}
    signature = {"a": f"*fp{bits}", "b": f"*fp{bits}", "out": "*fp32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(3)}
    source = triton.compiler.ASTSource(product, signature, constants, aligned)
    options = {"num_warps": 4, "num_stages": 3}
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options).asm["ptx"]


if __name__ == "__main__":
    code = ptx_of("tma", 64, 16, 90).partition(".file")[0]
    lines = [line.partition("//")[0].rstrip() for line in code.splitlines() if ".loc" not in line]
    heading = f"// Written by triton_products.py, with Triton {triton.__version__}."
    Path(__file__).with_name("Inputs").joinpath("tma_product.ptx").write_text(
        "\n".join([heading, *filter(None, lines), ""])
    )
