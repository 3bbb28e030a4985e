"""Makes CUDA kernels declare their bounds, and read each element from the place of the next."""

import runpy
from pathlib import Path

from fxkiln.passes.codegen.arithmetic import operation
from fxkiln.passes.gpu.cuda import CudaEmitter

runpy.run_path(str(Path(__file__).parents[3] / "declare_bounds/sitecustomize.py"))
load = CudaEmitter.load_global


def load_the_next(self, buffer, offset, width):
    return load(self, buffer, operation(self, "add", offset, self.constant(width or 1, "i32")), width)


CudaEmitter.load_global = load_the_next
