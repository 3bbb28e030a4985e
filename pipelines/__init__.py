"""For each target, the order of the passes and IREE's flags. Internal to fxkiln."""

from typing import TYPE_CHECKING

from .._base.errors import UsageError
from . import cpu
from .target import Options, Target

if TYPE_CHECKING:
    from ..passes.rewrite import Pass

__all__ = ["OPTIONAL", "Options", "Target", "iree_flags", "parse_target", "pipeline", "torch_passes"]

# What `Options.skip` may name, in the order in which they run: passes, then steps of generate-kernels.
OPTIONAL = (
    *("fold-constants", "simplify-layout", "fuse-layer-norm", "fuse-softmax", "fuse-gelu"),
    *(
        "inline-maps",
        "fuse-attention",
        "sparse-updates",
        "winograd",
        "fuse-nodes",
        "fuse-windows",
        "group-kernels",
    ),
)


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


def torch_passes() -> "list[Pass]":
    """The passes that every target starts with."""
    from ..passes import (
        check_backend_contract,
        decompose_addmm,
        fold_constants,
        fuse_gelu,
        fuse_layer_norm,
        fuse_softmax,
        simplify_layout,
    )

    return [
        decompose_addmm.PASS,
        fold_constants.PASS,
        simplify_layout.PASS,
        fuse_layer_norm.PASS,
        fuse_softmax.PASS,
        fuse_gelu.PASS,
        check_backend_contract.PASS,
    ]


def pipeline(target: Target, options: Options) -> "list[Pass]":
    from ..passes.generate_kernels import generate_kernels

    if unknown := [name for name in options.skip if name not in OPTIONAL]:
        raise UsageError(f"{unknown[0]!r} cannot be skipped; the optional passes are {', '.join(OPTIONAL)}")
    if target.kind == "cpu":
        backend = cpu.backend(target, options)
    elif options.profile:
        raise UsageError("kernels can be profiled only on the CPU")
    else:
        from . import gpu

        backend = gpu.backend(target, options)
    kept = [step for step in torch_passes() if step.name not in options.skip]
    return [*kept, generate_kernels(backend, options.skip, options.profile)]
