"""The distribution `fxkiln-runtime`, in an environment that has nothing else."""

import json
import os
import platform
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import released_models as models
import torch

import fxkiln

ROOT, INPUTS = Path(__file__).parents[2], Path(__file__).with_name("Inputs")
USE = """
import importlib.util, json, sys
import numpy as np
import fxkiln_runtime
assert not any(map(importlib.util.find_spec, ["fxkiln", "torch", "iree.compiler", "sympy"]))
inputs, words, rows, labels = json.loads(sys.argv[1])
modules = [fxkiln_runtime.load(f"{inputs}/tagger_{kind}.vmfb") for kind in ("cpu", "vulkan")]
results = [module(np.array(words))["scores"] for module in modules]
results.append(fxkiln_runtime.load_step(f"{inputs}/step.vmfb")(np.array(rows, np.float32), np.array(labels)))
print(json.dumps([each.tolist() for each in results]))
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the modules hold x86-64 code")


def call(*words, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=cwd, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(source):
    call(sys.executable, "-m", "venv", "--without-pip", folder := source.with_name("environment"))
    (folder / "vulkan").symlink_to(Path(sys.prefix, "vulkan"))
    return folder


@pytest.fixture
def wheel(source):
    call(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent, source / "python/runtime"
    )
    return next(source.parent.glob("*.whl"))


@pytest.fixture
def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "--all"], [*identity, "commit", "--message=Test"]):
        call("git", *words, cwd=source)
    return f"git+{source.as_uri()}#subdirectory=python/runtime"


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_it_is_small_and_runs_modules_and_steps(origin, request, environment, vulkan, assert_close):
    python = environment / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    call(*pip, "install", request.getfixturevalue(origin))
    files = (path for path in (environment / "lib").rglob("*") if path.is_file())
    assert sum(path.stat().st_size for path in files) < 135e6

    words, (rows, labels) = models.words(5), models.batch(models.STEPS_TAKEN)
    given = json.dumps([str(INPUTS), words.tolist(), rows.tolist(), labels.tolist()])
    results = [torch.tensor(each) for each in json.loads(call(python, "-c", USE, given, cwd=environment))]
    with torch.no_grad():
        scores = models.filled(models.Tagger())(words)["scores"]
    assert_close(results, [scores, scores, fxkiln.load_step(INPUTS / "step.vmfb")(rows, labels)])
    printed = call(
        environment / "bin" / "fxkiln-runtime", "run", INPUTS / "tagger_cpu.vmfb", "--random-inputs"
    )
    assert printed.startswith("result[0]")
    call(*pip, "uninstall", "--yes", "fxkiln-runtime")


def test_it_works_beside_fxkiln_with_the_same_dependencies(run_python):
    code = """
        import sys
        sys.path.append(sys.argv[1])
        import fxkiln, fxkiln_runtime, numpy
        modules = [package.load(sys.argv[2]) for package in (fxkiln, fxkiln_runtime)]
        first, second = (module(numpy.arange(4))["scores"] for module in modules)
        assert first.any() and (first == second).all() and fxkiln.__version__ == fxkiln_runtime.__version__
    """
    run_python(code, ROOT / "python/runtime", INPUTS / "tagger_cpu.vmfb")
    whole, part = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "python/runtime")
    )
    assert set(part["dependencies"]) < set(whole["dependencies"])
    assert part["optional-dependencies"]["generate"] == whole["optional-dependencies"]["generate"]
