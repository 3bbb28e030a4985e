"""Fixtures for every test: a comparison with eager, CUDA and Vulkan devices, commands and child processes."""

import contextlib
import copy
import fnmatch
import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import cuda_double
import pytest
from cuda_double import control
from cuda_double.library import NoCompilerError, bounds_environment
from hypothesis import settings

import fxkiln
from fxkiln.tools import cli

settings.register_profile("fxkiln", derandomize=True, deadline=None, database=None)
settings.load_profile("fxkiln")

# Every compile in every test, and in its child processes, verifies the loop IR after each pass.
os.environ["FXKILN_VERIFY"] = "1"

ROOT = Path(__file__).resolve().parents[1]
ALSO_SLOW = [line for line in (ROOT / "test/also_slow.txt").read_text().splitlines() if line[0] != "#"]


def pytest_configure():
    """Hides real GPUs. A process keeps the first CUDA driver that it opens, so the double must come first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    opens_a_driver = [sys.executable, "-S", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    if subprocess.run(opens_a_driver, capture_output=True).returncode == 0:
        with contextlib.suppress(NoCompilerError):
            control.load()


def pytest_itemcollected(item):
    if any(fnmatch.fnmatchcase(item.nodeid, pattern) for pattern in ALSO_SLOW):
        item.add_marker(pytest.mark.slow)


def asks_for_cuda(item):
    """By naming the fixture, or with a parameter "cuda" that it will hand to `getfixturevalue`."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "cuda" in [*item.fixturenames, *(value for value in parameters if isinstance(value, str))]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The double cannot be unloaded, so it shows no device to the tests that did not ask for one."""
    if control.is_loaded():
        control.exchange_setting("devices", int(asks_for_cuda(item)))
        control.load().cudaDoubleForgetFailures()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests out of the user's compile cache, unless FXKILN_CACHE_DIR names one."""
    with pytest.MonkeyPatch.context() as patch:
        if "FXKILN_CACHE_DIR" not in os.environ:
            patch.setenv("FXKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference material beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "dumps").is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout to build packages from."""
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "test")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("copy") / "source", symlinks=True, ignore=leftovers)


@pytest.fixture(scope="session")
def vulkan():
    """The name of the target for lavapipe."""
    from fxkiln._runtime import discovery

    try:
        targets = [device.target for device in discovery.devices("vulkan")]
    except fxkiln.DeviceError:
        targets = []
    if "vulkan:llvmpipe" not in targets:
        if os.environ.get("FXKILN_REQUIRE_VULKAN"):
            pytest.fail("lavapipe was installed but cannot be opened")
        pytest.skip("lavapipe is not installed; scripts/test installs it")
    return "vulkan:llvmpipe"


@pytest.fixture(scope="session")
def cuda():
    """Makes the double this process's CUDA driver, and gives the name of its target."""
    try:
        control.load()
    except NoCompilerError as error:
        pytest.skip(str(error))
    return "cuda:sm_90"


@pytest.fixture(params=["cpu", "cuda", "vulkan"])
def each_target(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture(params=["cuda", "vulkan"])
def each_gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cuda_as(cuda):
    """`cuda_as("sm_75")` makes the double that device until the test ends, and gives its target's name."""
    with contextlib.ExitStack() as stack:

        def become(arch):
            stack.enter_context(cuda_double.configured(arch=int(arch.removeprefix("sm_").removesuffix("a"))))
            return f"cuda:{arch}"

        yield become


@pytest.fixture(scope="module")
def declared_bounds():
    """For the rest of the file, the double sees a kernel leave its buffer, and not only its allocation."""
    from fxkiln._compiler import pool

    with pytest.MonkeyPatch.context() as patch:
        for name, value in bounds_environment().items():
            patch.setenv(name, value)
        pool.stop_workers()
        yield
        pool.stop_workers()


@pytest.fixture(scope="session")
def run_python():
    """Runs code in a new interpreter, asserts its exit status, and returns what it printed."""

    def run(code, *arguments, status=0, env=None, timeout=300):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=timeout,
            env=os.environ | (env or {}),
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


@dataclass
class Outcome:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `fxkiln WORDS` in an empty directory, and asserts its exit status.

    It runs inside the test's process, which saves importing torch each time.
    """
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, program=cli.main):
        capsys.readouterr()
        try:
            actual = program([str(word) for word in words])
        except SystemExit as stop:
            actual = stop.code
        outcome = Outcome(*capsys.readouterr())
        assert actual == status, outcome
        assert "Traceback" not in outcome.err or "--debug" in words
        return outcome

    return run


@pytest.fixture(scope="session")
def assert_close():
    """Asserts that two results, nested or not, match as the docs define it."""
    from fxkiln._base.dtypes import name_of
    from fxkiln._diagnose.compare import SINGLE_F32_OP_TOLERANCE, TOLERANCES, compare
    from fxkiln._graph.trees import flatten

    def check(got, want, tol=None, name="result"):
        got_leaves, want_leaves = flatten(got)[0], flatten(want)[0]
        assert len(got_leaves) == len(want_leaves), f"{name} has the wrong structure"
        for position, (mine, theirs) in enumerate(zip(got_leaves, want_leaves, strict=True)):
            if isinstance(mine, int) or isinstance(theirs, int):
                assert mine == theirs, f"{name} {position}"
                continue
            dtype = name_of(getattr(theirs, "dtype", None))
            default = TOLERANCES[dtype] if dtype in ("f16", "bf16") else SINGLE_F32_OP_TOLERANCE
            comparison = compare(f"{name} {position}", mine, theirs, default if tol is None else tol)
            assert comparison.ok, str(comparison)

    return check


@pytest.fixture(scope="session")
def matches_eager(assert_close):
    """Compiles a model or function, and asserts that it does what the model itself does.

    The calls are `args`, then each tuple in `also`. Results, arguments and buffers are compared after
    each, and all the results again at the end. Returns the module.
    """
    import torch

    def check(model, *args, kwargs=None, also=(), tol=None, threads=2, **options):
        eager = copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model
        module = fxkiln.compile(model, copy.deepcopy(args), copy.deepcopy(kwargs), threads=threads, **options)
        results = []
        for call in (args, *also):
            mine, theirs = (copy.deepcopy((call, kwargs or {})) for _ in range(2))
            got = module(*mine[0], **mine[1])
            with torch.no_grad():
                want = copy.deepcopy(eager(*theirs[0], **theirs[1]))
            assert_close(got, want, tol)
            assert_close(mine, theirs, tol, "argument")
            buffers = dict(eager.named_buffers()) if isinstance(eager, torch.nn.Module) else {}
            for name, value in module.get_state().items():
                if name in buffers:
                    assert_close(value, buffers[name], tol, name)
            results.append((got, want))
        for got, want in results:
            assert_close(got, want, tol, "earlier result")
        return module

    return check
