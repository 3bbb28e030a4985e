"""Runs IREE in two halves for a module that needs SPIR-V 1.6, so that what it writes can be made valid."""

from collections.abc import Callable, Sequence

from .._base.errors import CompileError
from . import pool

_FEATURES = (
    "--iree-vulkan-target-features=spirv:v1.6,cap:Shader,cap:CooperativeMatrixKHR,cap:BFloat16TypeKHR,"
    "cap:BFloat16CooperativeMatrixKHR,ext:SPV_KHR_cooperative_matrix,ext:SPV_KHR_bfloat16"
)
_BETWEEN = "executable-targets"
_LATER = ("hal", "vm", "end")


def is_used(lowered: bytes) -> bool:
    """Bytecode, like text, holds the name of each kind of operation in it."""
    return b"KHR.CooperativeMatrixMulAdd" in lowered or b"SDot" in lowered


def generate(
    run_iree: Callable[[bytes, Sequence[str]], bytes], lowered: bytes, flags: Sequence[str]
) -> bytes:
    def having(*changed: str) -> list[str]:
        names = {flag.partition("=")[0] for flag in (_FEATURES, *changed)}
        return [*(flag for flag in flags if flag.partition("=")[0] not in names), _FEATURES, *changed]

    if any(flag.startswith("--compile-to=") and flag.partition("=")[2] not in _LATER for flag in flags):
        return run_iree(lowered, having())
    translated = run_iree(lowered, having(f"--compile-to={_BETWEEN}", "--emit-mlir-bytecode"))
    try:
        upgraded = pool.run("upgrade_memory_model", translated)
    except pool.WorkerFailure as failure:
        raise CompileError(f"{failure}\n  stage: generate code") from None
    return run_iree(upgraded, having(f"--compile-from={_BETWEEN}"))
