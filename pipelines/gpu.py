"""The CUDA and Vulkan targets: what each device offers, and IREE's flags for it."""

import dataclasses
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from .._base.errors import UsageError
from ..passes.gpu.device import Device
from ..passes.gpu.instructions import cooperative_feature
from .target import Options, Target

if TYPE_CHECKING:
    from ..passes.codegen.backend import Backend

_DEFAULTS = {"cuda": "sm_80", "vulkan": "portable"}


def _ampere_or_later(shared_kib: int, processors: int, *more: str) -> Device:
    features = "sm_75", "sm_80", *more
    return Device("cuda", shared_kib << 10, processors, 32, features=features, async_copy=True)


# Processors are those of the T4, A100, A10, L40S, H100, B200 and RTX 5090.
# From sm_90 on, ptxas takes more registers for the same attention.
CUDA = {
    "sm_75": Device("cuda", 64 << 10, 40, 32, features=("sm_75",)),
    "sm_80": replace(_ampere_or_later(163, 108), most_held=192),
    "sm_86": replace(_ampere_or_later(99, 72), most_held=192),
    "sm_89": replace(_ampere_or_later(99, 142), most_held=192),
    "sm_90": _ampere_or_later(227, 132),
    "sm_90a": _ampere_or_later(227, 132, "sm_90a"),
    "sm_100": replace(_ampere_or_later(227, 148), most_held=144),
    "sm_120": _ampere_or_later(99, 170),
}
# Devices that run the code of an older architecture, which has no more shared memory than they do.
_CUDA_RELATIVES = {"sm_87": "sm_80", "sm_103": "sm_100", "sm_110": "sm_100", "sm_121": "sm_120"}
_CUDA_NAMES = {
    **{"turing": "sm_75", "t4": "sm_75", "ampere": "sm_80", "a100": "sm_80", "ada": "sm_89"},
    **{"hopper": "sm_90", "h100": "sm_90", "h200": "sm_90", "b200": "sm_100"},
}
# IREE 3.14 knows none of these, so a module describes the device itself.
_SELF_DECLARED = ("sm_90", "sm_90a", "sm_100")
# tensormap.replace is older than PTX 8.6, but some drivers from before that misread its strides.
_PTX_VERSIONS = {"sm_89": 78, "sm_90": 78, "sm_90a": 86, "sm_100": 86, "sm_120": 87}


def _matrices(subgroup: int, **shapes: tuple[int, int, int]) -> tuple[str, ...]:
    return tuple(cooperative_feature(operand, shape, subgroup) for operand, shape in shapes.items())


# The cooperative matrices are those that Mesa's drivers list from Turing and RDNA 3 on; bf16 came later.
# Mobile devices have no shape in common.
_CUBE = (16, 16, 16)
VULKAN = {
    "nvidia": Device(
        "vulkan", 48 << 10, 72, 32, features=_matrices(32, f16=_CUBE, bf16=_CUBE, i8=(16, 16, 32))
    ),
    "amd": Device("vulkan", 32 << 10, 60, 32, features=_matrices(32, f16=_CUBE, bf16=_CUBE, i8=_CUBE)),
    "mobile": Device("vulkan", 32 << 10, 8, 1, most_threads=256, floats=("f16", "f32")),
    # Lavapipe takes long to compile unrolled loops.
    "llvmpipe": Device(
        "vulkan",
        32 << 10,
        2,
        4,
        most_threads=256,
        unrolled_fmas=64,
        features=_matrices(8, f16=(8, 8, 8), i8=(8, 8, 8)),
    ),
    "portable": Device("vulkan", 16 << 10, 32, 1, most_threads=256, floats=("f32",)),
}
# IREE's names for Vulkan devices, and the profile of each.
_VULKAN_FAMILIES = {
    "nvidia": r"pascal|volta|turing|ampere|ada|sm_\d+|a100|rtx\d{4}\w*",
    "amd": r"[rc]dna\d|gfx[0-9a-f]{3,4}|(rx|mi|w|r)\d{3,4}\w*",
    "mobile": r"valhall\d?|mali-g\d+|adreno\w*",
    "portable": r"vp_android_baseline_2022",
}
_PLAIN = "-plain"  # After a profile's name: with no cooperative matrices.
_LLVMPIPE_NAMES = [f"llvmpipe-{arch}" for arch in CUDA]
_VULKAN_INTEGERS = (
    "shaderInt8",
    "shaderInt16",
    "shaderInt64",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
)


def _vulkan_device(arch: str) -> Device | None:
    if arch.endswith(_PLAIN):
        device = _vulkan_device(arch.removesuffix(_PLAIN))
        return device and dataclasses.replace(device, features=())
    family = next((name for name, pattern in _VULKAN_FAMILIES.items() if re.fullmatch(pattern, arch)), arch)
    return VULKAN.get(family)


def _vulkan_features(device: Device) -> list[str]:
    features = [*_VULKAN_INTEGERS, *(f"shaderFloat{name[1:]}" for name in device.floats if name != "f32")]
    features.append(f"maxComputeWorkGroupInvocations>={device.most_threads}")
    if device.subgroup > 1:
        features += ["subgroupShuffle", f"minSubgroupSize>={device.subgroup}"]
    return [*features, f"maxComputeSharedMemorySize>={device.shared_bytes}"]


def parse(kind: str, arch: str) -> Target:
    notes = (
        []
        if arch
        else [f"no {kind} device that fxkiln knows is present: compiled for {kind}:{_DEFAULTS[kind]}"]
    )
    arch = arch or _DEFAULTS[kind]
    if kind == "vulkan":
        if arch in _LLVMPIPE_NAMES:
            notes.append(f"vulkan:{arch} is another name for vulkan:llvmpipe, which has no tensor cores")
            arch = "llvmpipe"
        if (device := _vulkan_device(arch)) is None:
            raise UsageError(
                f"unknown Vulkan profile {arch!r}; use {', '.join(VULKAN)}, or IREE's name for a GPU"
            )
        return Target(kind, arch, tuple(_vulkan_features(device)), tuple(notes))
    arch = _CUDA_NAMES.get(arch) or _CUDA_RELATIVES.get(arch, arch)
    if arch not in CUDA:
        raise UsageError(f"unknown or unsupported CUDA architecture {arch!r}; use {', '.join(CUDA)}")
    return Target(kind, arch, notes=tuple(notes))


def without_matrices(target: Target) -> Target:
    """For those of a Vulkan profile's devices that do not list its cooperative matrices."""
    return parse(target.kind, target.arch + _PLAIN)


def device_of(target: Target) -> Device:
    device = CUDA[target.arch] if target.kind == "cuda" else _vulkan_device(target.arch)
    assert device is not None
    return device


def _ptx_version(arch: str) -> str:
    return f"+ptx{_PTX_VERSIONS.get(arch, 76)}"


def _cuda_declaration(arch: str) -> str:
    limits = (
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,"
        " subgroup = shuffle|arithmetic, subgroup_size_choices = [32],"
        " max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024,"
        f" max_workgroup_memory_bytes = {CUDA[arch].shared_bytes},"
        " max_workgroup_counts = [2147483647, 65535, 65535]"
    )
    info = f'#iree_gpu.target<arch = "{arch}", features = "{_ptx_version(arch)}", wgp = <{limits}>>'
    executable = f'#hal.executable.target<"cuda", "cuda-nvptx-fb", {{iree_codegen.target_info = {info}}}>'
    return f'#hal.device.target<"cuda", [{executable}]>'


def iree_flags(target: Target) -> list[str]:
    if target.kind == "cuda":
        named = (
            f"--iree-cuda-target={target.arch}",
            f"--iree-cuda-target-features={_ptx_version(target.arch)}",
        )
        return [
            "--iree-hal-target-device=cuda",
            *(() if target.arch in _SELF_DECLARED else named),
            # A warp takes the targets of a jump table one after another, where comparisons can be predicated.
            "--min-jump-table-entries=1000000",
        ]
    return [
        "--iree-hal-target-device=vulkan",
        # The kernels keep to the profile's limits themselves; this one only has to permit them all.
        "--iree-vulkan-target=ampere",
        "--iree-vulkan-dispatch-abi=bda",
        # For a later SPIR-V, IREE 3.14 writes that version's entry points under the header of an earlier one.
        "--iree-vulkan-target-features=spirv:v1.3,cap:Shader",
        # Reused command buffers give wrong results from the second call on.
        "--iree-hal-memoization=false",
    ]


def backend(target: Target, options: Options) -> "Backend":
    from ..passes.gpu.backend import GpuBackend

    is_declared = target.kind == "cuda" and target.arch in _SELF_DECLARED
    declared_as = _cuda_declaration(target.arch) if is_declared else ""
    return GpuBackend(
        device_of(target), options.tf32, declared_as=declared_as, atomic_updates=options.atomic_updates
    )
