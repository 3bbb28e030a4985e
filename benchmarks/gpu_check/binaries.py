"""Checks a compiled module with no device: spirv-val reads its SPIR-V, and ptxas assembles its PTX."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fxkiln._base.errors import UsageError
from fxkiln._stages import Lowered
from fxkiln.passes.gpu.device import Device
from fxkiln.pipelines import gpu, parse_target

_REGISTERS_OF_PROCESSOR = 65536
_MOST_CUDA_THREADS = 1024
_SPIRV_SIZES = {"uint": 4, "int": 4, "float": 4, "ulong": 8, "long": 8, "double": 8}


@dataclass
class Binary:
    """One kernel, as the vendor's tool sees it. Only ptxas knows the registers."""

    threads: int = 0
    shared_bytes: int = 0
    registers: int = 0
    uses_mma: bool = False
    uses_wgmma: bool = False


@dataclass
class Findings:
    kernels: dict[str, Binary] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    flops: int = 0  # Of the matrix products in a call.
    tensor_core_flops: int = 0  # Those in kernels that have mma.sync, wgmma or cooperative matrices.
    wgmma_flops: int = 0  # Those of them with wgmma, which ptxas makes HGMMA.


def find_tool(name: str) -> str | None:
    """Beside the private lavapipe, or on the PATH."""
    return shutil.which(name, path=Path(sys.prefix, "vulkan/bin")) or shutil.which(name)


def _run(name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    if (tool := find_tool(name)) is None:
        raise UsageError(
            f"{name} was not found; it comes with {'CUDA' if name == 'ptxas' else 'spirv-tools'}"
        )
    return subprocess.run([tool, *map(str, arguments)], capture_output=True, text=True, check=False)


def examine(lowered: Lowered) -> Findings:
    """Compiles the module, and checks each of its kernels against the target."""
    target, findings = parse_target(lowered.report.target), Findings()
    device = gpu.device_of(target)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        flags = [f"--iree-hal-dump-executable-binaries-to={directory}"]
        code = lowered.compile(iree_flags=flags)._program.code
        if target.kind == "cuda":
            _examine_ptx(sorted(directory.glob("*.ptx")), target.arch, code, findings)
        else:
            for path in sorted(directory.glob("*.spv")):
                _examine_spirv(path, findings)
    dispatches = lowered.report.dispatches
    absent = {dispatch.kernel for dispatch in dispatches} - findings.kernels.keys()
    findings.problems += [
        f"{kernel}: the module launches it, but no binary has it" for kernel in sorted(absent)
    ]
    for kernel, binary in findings.kernels.items():
        findings.problems += [f"{kernel}: {problem}" for problem in _beyond_limits(binary, device)]
    for dispatch in (each for each in dispatches if not each.at_load and each.kernel not in absent):
        findings.flops += dispatch.flops
        findings.tensor_core_flops += dispatch.flops * findings.kernels[dispatch.kernel].uses_mma
        findings.wgmma_flops += dispatch.flops * findings.kernels[dispatch.kernel].uses_wgmma
    return findings


def _beyond_limits(binary: Binary, device: Device) -> Iterable[str]:
    if binary.shared_bytes > device.shared_bytes:
        yield f"{binary.shared_bytes} bytes of shared memory exceed {device.shared_bytes}"
    if not 0 < binary.threads <= min(device.most_threads, _MOST_CUDA_THREADS):
        yield f"a workgroup of {binary.threads} threads does not fit"
    if binary.threads * binary.registers > _REGISTERS_OF_PROCESSOR:
        yield f"{binary.threads} threads of {binary.registers} registers do not fit"


def _sections(heading: str, text: str) -> dict[str, str]:
    _, *parts = re.split(heading, text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _examine_ptx(paths: Iterable[Path], arch: str, code: bytes, findings: Findings) -> None:
    launches = _cuda_exports(code)
    for path in paths:
        done = _run("ptxas", "-v", f"-arch={arch}", path, "-o", path.with_suffix(".cubin"))
        if done.returncode:
            findings.problems.append(done.stderr.strip())
        # Such as that it has serialised wgmma, waits for one unasked, or ignores setmaxnreg.
        findings.problems += re.findall(r"\(C75\d\d\) .*", done.stderr)
        reports = _sections(r"Compiling entry function '(\w+)'", done.stderr)
        for name, text in _sections(r"\.entry (\w+)", path.read_text()).items():
            binary, report = launches.pop(name, Binary()), reports.get(name, "")
            findings.kernels[name] = binary
            binary.uses_wgmma = "wgmma.mma_async" in text
            binary.uses_mma = binary.uses_wgmma or "mma.sync" in text
            binary.registers = max(map(int, re.findall(r"Used (\d+) registers", report)), default=0)
            # Warpgroups can only trade the registers that the workgroup starts with.
            if "setmaxnreg" in text and (binary.registers + 8) * binary.threads <= _REGISTERS_OF_PROCESSOR:
                findings.problems.append(f"{name}: {binary.registers} registers are too few for setmaxnreg")
            if spilled := sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", report))):
                findings.problems.append(f"{name}: {spilled} bytes of spills and stack")
    findings.problems += [f"{name}: the module exports it, but no PTX has it" for name in launches]


class _Table:
    """Reads one table of a FlatBuffer."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = self._follow(reference)

    def _number(self, at: int, size: int = 4, signed: bool = False) -> int:
        return int.from_bytes(self._data[at : at + size], "little", signed=signed)

    def _follow(self, reference: int) -> int:
        return reference + self._number(reference)

    def _field(self, number: int) -> int | None:
        layout = self._start - self._number(self._start, signed=True)
        offset = self._number(layout + 4 + 2 * number, 2) if 4 + 2 * number < self._number(layout, 2) else 0
        return self._start + offset if offset else None

    def word(self, number: int) -> int:
        return 0 if (at := self._field(number)) is None else self._number(at)

    def _vector(self, number: int) -> tuple[int, int]:
        at = self._field(number)
        return (0, 0) if at is None else (self._follow(at) + 4, self._number(self._follow(at)))

    def text(self, number: int) -> str:
        start, length = self._vector(number)
        return self._data[start : start + length].decode()

    def tables(self, number: int) -> "list[_Table]":
        start, length = self._vector(number)
        return [_Table(self._data, start + 4 * n) for n in range(length)]


def _cuda_exports(code: bytes) -> dict[str, Binary]:
    """What IREE's runtime will ask the driver for, by the fields of its cuda_executable_def.fbs."""
    exports = {}
    # A header has the identifier, the version 0, a length and 48 reserved bytes. The FlatBuffer after it
    # repeats the identifier, where padding may follow that looks like the start of another header.
    for match in re.finditer(rb"CDA1\0{4}.{8}\0{48}(?=.{4}CDA1)", code, re.DOTALL):
        for export in _Table(code, match.end()).tables(0):
            exports[export.text(1)] = Binary(threads=export.word(2), shared_bytes=export.word(3))
    return exports


def _examine_spirv(path: Path, findings: Findings) -> None:
    text, done = _run("spirv-dis", path).stdout, _run("spirv-val", "--target-env", "vulkan1.3", path)
    arrays = dict(re.findall(r"(%\w+) = OpTypeStruct %_arr_(\w+)", text))
    used = Counter(re.findall(r"= OpVariable %_ptr_Workgroup_(\w+) Workgroup", text))
    shared = 0
    for struct, count in used.items():
        element, _, length = arrays[f"%{struct}"].split("_")[:3]
        shared += count * _SPIRV_SIZES[element] * int(length)
    for name, threads in re.findall(r"OpExecutionMode %(\w+) LocalSize (\d+) 1 1", text):
        findings.kernels[name] = Binary(int(threads), shared, uses_mma="OpCooperativeMatrixMulAddKHR" in text)
    if re.search(r"OpBranchConditional %\w+ (%\w+) \1\b", text):
        findings.problems.append(f"{path.name}: the two sides of a branch were merged, which loses one")
    if done.returncode:
        findings.problems.append(f"{path.name}: {(done.stderr or done.stdout).strip()}")
