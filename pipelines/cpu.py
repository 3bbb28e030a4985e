"""CPU targets: their features, and IREE's flags for them."""

import contextlib
import functools
import platform
import re
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from .._base import machine
from .._base.errors import UsageError
from .._base.toolchain import iree_compile_path
from .target import Options, Target

if TYPE_CHECKING:
    from ..passes.codegen.backend import Backend

_ARCHITECTURES = ("x86_64", "aarch64")
# A named CPU is a family, so it gets the cache of its least member.
_LEAST_CACHE_BYTES = 256 << 10
_LEAST_AVX512_CACHE_BYTES = 512 << 10


@functools.cache
def parse(processor: str) -> Target:
    if processor in ("", "host"):
        features = tuple(machine.present_features())
        return Target("cpu", platform.machine(), features, (), "host", _host_cache_bytes())
    processor = {"arm64": "aarch64", "x86_64": "x86-64"}.get(processor, processor)
    # A family's name stands for LLVM's "generic", which every architecture has.
    families = (processor,) if processor in _ARCHITECTURES else _ARCHITECTURES
    for architecture in families if re.fullmatch(r"[\w.-]+", processor) else ():
        if (known := _features_of(Target("cpu", architecture, processor=processor))) is not None:
            cache = _LEAST_AVX512_CACHE_BYTES if "avx512f" in known else _LEAST_CACHE_BYTES
            return Target("cpu", architecture, known, (), processor, cache)
    raise UsageError(
        f"unknown CPU {processor!r}; use `cpu` for this machine, or one of LLVM's names, "
        "such as cpu:x86-64-v3, cpu:x86-64-v4, cpu:znver3, cpu:aarch64 or cpu:neoverse-n1"
    )


def _host_cache_bytes() -> int:
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError, ValueError):
            if int((cache / "level").read_text()) == 2:
                return max(
                    int((cache / "size").read_text().strip().removesuffix("K")) << 10, _LEAST_CACHE_BYTES
                )
    return _LEAST_CACHE_BYTES


def _features_of(target: Target) -> tuple[str, ...] | None:
    """Asks IREE, which holds LLVM's tables. None if the architecture has no such CPU."""
    command = [iree_compile_path(), "-", *iree_flags(target), "--compile-to=preprocessing"]
    done = subprocess.run(command, input="module {}", capture_output=True, text=True)
    found = re.search(r'cpu_features = "([^"]*)"', done.stdout)
    if found is None or "Unknown CPU" in done.stderr:
        return None
    return tuple(feature[1:] for feature in found[1].split(",") if feature.startswith("+"))


def iree_flags(target: Target) -> list[str]:
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={'generic' if target.processor == 'aarch64' else target.processor}",
        "--iree-llvmcpu-debug-symbols=false",
        # Linked into one, IREE 3.14 would put the executables through LLVM on a single thread.
        "--iree-hal-link-executables=false",
    ]
    triple = f"--iree-llvmcpu-target-triple={target.arch}-unknown-linux-gnu"
    return flags if target.processor == "host" else [*flags, triple]


def backend(target: Target, options: Options) -> "Backend":
    from ..passes.cpu.backend import CpuBackend
    from ..passes.cpu.machine import Machine

    machine = Machine.of(target.arch, target.features, target.cache_bytes)
    return CpuBackend(machine, options.atomic_updates, options.chain_kernels)
