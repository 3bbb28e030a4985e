"""The package as others get it: imported, built into a wheel, and used from CMake."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import fxkiln

ROOT = Path(__file__).parents[2]
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")


def call(*words, cwd=None):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_nothing_heavy(run_python):
    loaded = run_python("import sys, fxkiln; print(*sys.modules)").split()
    assert not {"torch", "torch_mlir", "iree", "numpy"}.intersection(loaded)


def test_every_public_name_exists():
    assert [getattr(fxkiln, name).__name__ for name in fxkiln.__all__] == fxkiln.__all__


def test_a_wheel_built_from_the_sdist_holds_every_module(tmp_path):
    source = tmp_path / "source"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "test")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    expected = {path.relative_to(source / "python") for path in (source / "python" / "fxkiln").rglob("*.py")}
    for folder in ("passes", "pipelines", "tools"):
        expected |= {"fxkiln" / path.relative_to(source) for path in (source / folder).rglob("*.py")}
    assert expected | {Path("fxkiln/py.typed")} <= set(map(Path, zipfile.ZipFile(wheel).namelist()))


def configure(source, build):
    call("cmake", "-S", source, "-B", build, f"-DFXKILN_EXECUTABLE={sysconfig.get_path('scripts')}/fxkiln")


@needs_cmake
def test_a_cmake_project_compiles_a_module_once(tmp_path):
    configure(ROOT / "examples" / "cmake", tmp_path)
    assert "Compiling mlp_block" in call("cmake", "--build", tmp_path)
    assert "Compiling mlp_block" not in call("cmake", "--build", tmp_path)
    assert fxkiln.load(tmp_path / "mlp_block.vmfb").signature.outputs


@needs_cmake
def test_check_fxkiln_runs_lit_through_ctest(tmp_path):
    configure(ROOT, tmp_path)
    assert "check-fxkiln" in call("cmake", "--build", tmp_path, "--target", "help")
    assert f'{ROOT / "test"}"' in call("ctest", "--show-only", "--verbose", cwd=tmp_path)
