"""With this folder on PYTHONPATH, the compiler's process makes each CUDA kernel declare its buffers' lengths.

A driver is only given pointers, and many buffers share an allocation. The declarations are comments to a real
driver; ptx/global_memory.h says what the double does with them.
"""

import sys
from collections import ChainMap


def declare_bounds_in_kernels() -> None:
    from fxkiln.passes.gpu.cuda import CudaEmitter

    finish = CudaEmitter.kernel

    def kernel(self, *arguments, **options):
        # Only now are the buffers known, but the declarations must come first, and use no value of the body.
        body, self.lines, self.known = self.lines, [], ChainMap()
        for buffer in self._bound:
            # LLVM may join the loads of a tensor's last bytes into a word, which every buffer has room for.
            length = buffer.nbytes if buffer in self._written else (buffer.nbytes + 3) // 4 * 4
            bounds = self.base_address(*self.memref(buffer)), self.index(length, "i64")
            self.ptx("//double: bound $0, $1", bounds)
        self.lines += body
        return finish(self, *arguments, **options)

    CudaEmitter.kernel = kernel


if "fxkiln._compiler.worker" in sys.orig_argv:
    declare_bounds_in_kernels()
