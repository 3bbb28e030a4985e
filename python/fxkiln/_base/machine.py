"""Facts about this machine's CPU."""

import functools
import math
import os
import platform
import re
import resource
from collections.abc import Iterable
from pathlib import Path

# The features that change which instructions LLVM picks for arithmetic: its names, then Linux's.
_FEATURE_FLAGS = {
    "x86_64": {
        **{
            name: name for name in ("ssse3", "sse4a", "popcnt", "movbe", "bmi2", "tbm", "gfni", "xop", "fma4")
        },
        **{name: name for name in ("avx", "avx2", "fma", "f16c")},
        **{f"avx512{name}": f"avx512{name}" for name in ("f", "cd", "vl", "dq", "bw", "ifma", "vbmi")},
        **{
            f"avx512{name}": f"avx512_{name}"
            for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
        },
        **{f"amx-{name}": f"amx_{name}" for name in ("tile", "int8", "bf16")},
        **{"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"},
        "avxvnni": "avx_vnni",
    },
    "aarch64": {
        **{name: name for name in ("sve", "sve2", "sme", "bf16", "i8mm", "sha3")},
        **{"fullfp16": "asimdhp", "fp16fml": "asimdfhm", "dotprod": "asimddp", "lse": "atomics"},
    },
}


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first = _read("/proc/cpuinfo").split("\n\n")[0]
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def _cpu_flags() -> str:
    return _cpuinfo().get("flags") or _cpuinfo().get("Features") or ""


def cpu_identity() -> str:
    return f"{cpu_name()} {_cpu_flags()}"


def missing_features(required: Iterable[str]) -> list[str]:
    flags = _cpu_flags().split()
    names = _FEATURE_FLAGS.get(platform.machine(), {}) if flags else {}
    return [feature for feature in required if feature in names and names[feature] not in flags]


def present_features() -> list[str]:
    known = _FEATURE_FLAGS.get(platform.machine(), {})
    return sorted(known.keys() - missing_features(known))


def peak_resident_bytes() -> int:
    # `ru_maxrss` also counts the parent's size at the time it started this process.
    if peak := re.search(r"VmHWM:\s*(\d+) kB", _read("/proc/self/status")):
        return int(peak[1]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def allowed_cores() -> list[set[int]]:
    """The logical CPUs that this process may use, by physical core."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores: dict[str | int, set[int]] = {}
    for cpu in sorted(allowed):
        cores.setdefault(_read(siblings.format(cpu)) or cpu, set()).add(cpu)
    return list(cores.values())


def core_count() -> int:
    """The physical cores that this process may use, within its control group's quota."""
    cores = len(allowed_cores())
    quota = _read("/sys/fs/cgroup/cpu.max").split() or [
        _read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    if len(quota) == 2 and all(part.isdigit() for part in quota):
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)
