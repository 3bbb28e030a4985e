"""Builds the double on demand, and gives the environment in which a process finds it."""

import contextlib
import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
FLAGS = (
    *("-std=c++20", "-march=native", "-fPIC", "-fvisibility=hidden"),
    # Arithmetic does just what it says.
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
    # Loops over a warp's lanes are vectorised.
    *("-O2", "-fvect-cost-model=dynamic", "-funswitch-loops", "-fno-math-errno", "-fno-trapping-math"),
)


class NoCompilerError(Exception):
    pass


def _compiler() -> str:
    return os.environ.get("CXX", "g++")


def _predefined_macros() -> list[bytes]:
    """They show the compiler's version and the processor's features."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        macros = subprocess.check_output([_compiler(), *FLAGS, "-dM", "-E", "-xc++", os.devnull])
        if b"__FLT16_MAX__" in macros:
            return sorted(macros.splitlines())
    raise NoCompilerError(f"the CUDA double needs g++ 12 or later, and `{_compiler()}` is missing or unfit")


def _fingerprint() -> str:
    """Of the sources, this recipe, the compiler and the processor."""
    files = sorted([*SOURCES.rglob("*.cc"), *SOURCES.rglob("*.h"), Path(__file__).resolve()])
    parts = [*_predefined_macros(), *(file.read_bytes() for file in files)]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _build(folder: Path) -> None:
    def run(*arguments: str | Path) -> None:
        subprocess.run([_compiler(), *arguments], check=True, cwd=folder)

    def compile_one(source: Path) -> Path:
        output = folder / f"{source.parent.name}-{source.stem}.o"
        run(*FLAGS, f"-I{SOURCES}", "-c", source, "-o", output)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(SOURCES.rglob("*.cc"))))
    for name in ("runtime", "development"):
        (folder / name).mkdir()
    run("-shared", "-Wl,-soname,libcuda.so.1,-z,nodelete", *objects, "-o", "runtime/libcuda.so.1")
    # IREE opens libcuda.so. Unlike a link, an empty library of that name is found once it has been loaded,
    # whatever the search path, and it leads to the real one.
    linking = "-Wl,-soname,libcuda.so,--no-as-needed,-rpath,$ORIGIN/../runtime"
    run("-shared", linking, "runtime/libcuda.so.1", "-o", "development/libcuda.so")
    for file in objects:
        file.unlink()


@functools.cache
def built() -> Path:
    """The folder that holds runtime/libcuda.so.1 and development/libcuda.so."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fxkiln-cuda-double")
    folder = cache / _fingerprint()
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                (unfinished := Path(scratch, "build")).mkdir()
                _build(unfinished)
                unfinished.rename(folder)
    return folder


def _prepended(variable: str, *folders: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))}


def environment(*, only_versioned: bool = False, **settings: object) -> dict[str, str]:
    """The variables that make the double a new process's driver, with settings such as `arch=75`.

    With `only_versioned` there is libcuda.so.1 and no libcuda.so, as in many containers.
    """
    folders = [built() / "runtime", *([] if only_versioned else [built() / "development"])]
    variables = {f"CUDA_DOUBLE_{name.upper()}": str(value) for name, value in settings.items()}
    return variables | _prepended("LD_LIBRARY_PATH", *folders)


def bounds_environment() -> dict[str, str]:
    """The variables under which kernels declare the lengths of their buffers. The cache would not know."""
    return _prepended("PYTHONPATH", SOURCES / "declare_bounds") | {"FXKILN_CACHE": "off"}
