"""The package as others get it: imported, built into a wheel, and used from CMake."""

import graphlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import grimp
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


def test_no_files_import_each_other_in_a_circle():
    """The layers are held by `lint-imports`. Imports in functions and under TYPE_CHECKING count."""
    imports = grimp.build_graph("fxkiln", cache_dir=None)
    imports.remove_import(
        importer="fxkiln._graph.graph", imported="fxkiln._stages"
    )  # The public Graph.lower.
    edges = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    assert "fxkiln.passes.loops.nodes" in graphlib.TopologicalSorter(edges).static_order()


def test_every_public_name_exists():
    assert [getattr(fxkiln, name).__name__ for name in fxkiln.__all__] == fxkiln.__all__


@pytest.fixture(scope="module")
def wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent, source)
    (built,) = source.parent.glob("*.whl")
    return built


@pytest.fixture
def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "--all"], [*identity, "commit", "--message=Test"]):
        call("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def test_a_wheel_built_from_the_sdist_holds_every_file(source, wheel):
    package = source / "python"
    walk = os.walk(package / "fxkiln", followlinks=True)
    expected = {Path(folder, name).relative_to(package) for folder, _, names in walk for name in names}
    assert Path("fxkiln/tools/cli.py") in expected
    assert not expected - set(map(Path, zipfile.ZipFile(wheel).namelist()))


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git_url", marks=pytest.mark.slow)])
def test_an_installed_copy_checks_an_example(origin, request, tmp_path, monkeypatch, run_python):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--target",
        tmp_path,
        request.getfixturevalue(origin),
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_python("import fxkiln; print(fxkiln.__file__)").startswith(str(tmp_path))
    example = ROOT / "examples" / "mlp_block.txt"
    assert "PASS" in call(tmp_path / "bin" / "fxkiln", "check", example, "--no-cache", cwd=tmp_path)


def configure(source, build):
    call("cmake", "-S", source, "-B", build, f"-DFXKILN_EXECUTABLE={sysconfig.get_path('scripts')}/fxkiln")


@needs_cmake
def test_a_cmake_project_compiles_a_module_once(tmp_path):
    configure(ROOT / "examples" / "cmake", tmp_path)
    assert "Compiling mlp_block" in call("cmake", "--build", tmp_path)
    assert "Compiling mlp_block" not in call("cmake", "--build", tmp_path)
    assert fxkiln.load(tmp_path / "mlp_block.vmfb").signature.outputs


@needs_cmake
def test_check_fxkiln_runs_lit_through_ctest(tmp_path, monkeypatch):
    configure(ROOT, tmp_path)
    monkeypatch.setenv("LIT_FILTER", "fuse_gelu")
    assert re.search(r"Passed *: +1 ", call("cmake", "--build", tmp_path, "--target", "check-fxkiln"))
