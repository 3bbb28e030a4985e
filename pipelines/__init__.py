"""For each target, the order of the passes and IREE's flags. Internal to fxkiln."""

from typing import TYPE_CHECKING

from .._base.errors import UsageError
from . import cpu
from .target import Options, Target

if TYPE_CHECKING:
    from ..passes.codegen.backend import Backend

__all__ = ["Options", "Target", "backend", "iree_flags", "parse_target"]


def parse_target(name: str) -> Target:
    kind, _, arch = name.partition(":")
    if kind == "cpu":
        return cpu.parse(arch)
    if kind in ("cuda", "vulkan"):
        from . import gpu

        return gpu.parse(kind, arch)
    raise UsageError(f"unknown target {name!r}; use cpu, cuda or vulkan, alone or as in cuda:sm_80")


def iree_flags(target: Target) -> list[str]:
    if target.kind == "cpu":
        return ["--compile-from=stream", *cpu.iree_flags(target)]
    from . import gpu

    return ["--compile-from=stream", *gpu.iree_flags(target)]


def backend(target: Target, options: Options) -> "Backend":
    if target.kind == "cpu":
        return cpu.backend(target, options)
    if options.profile:
        raise UsageError("kernels can be profiled only on the CPU")
    from . import gpu

    return gpu.backend(target, options)
