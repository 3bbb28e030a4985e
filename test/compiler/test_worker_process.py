"""The compiler's process: reuse, isolation, failures and interruption."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

import fxkiln
from fxkiln._base import progress
from fxkiln._compiler import driver, pool


@pytest.fixture(scope="module")
def graph():
    return fxkiln.capture(lambda x: x.relu() + 1, (torch.zeros(8),))


@pytest.fixture(autouse=True)
def reproducers_in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def children(pid):
    """Every living descendant, with its command line."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
            if int(parent) == pid and state != "Z":
                child = int(stat.parent.name)
                found |= {child: stat.with_name("cmdline").read_text()} | children(child)
        except OSError:
            pass
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.03)
    return value


def test_one_worker_serves_several_compiles_reports_progress_and_has_no_torch(graph):
    stages = []
    with progress.listening(lambda *stage: stages.append(stage)):
        graph.lower(cache=False).compile()
    (worker,) = pool._idle
    graph.lower(cache=False)
    assert pool._idle == [worker]
    assert list(dict.fromkeys(stage for stage, _ in stages)) == ["import", "lower", "generate code"]
    assert len({detail for stage, detail in stages if stage == "lower"}) > 2
    libraries = Path(f"/proc/{worker.process.pid}/maps").read_text()
    assert "libIREECompiler" in libraries
    assert "libtorch" not in libraries


def test_a_crash_in_a_pass_is_an_error_with_a_command_that_runs(graph):
    def crash(stage, detail):
        if stage == "lower" and detail == "parse":
            (worker,) = pool._workers
            worker.process.send_signal(signal.SIGSEGV)

    pool.stop_workers()
    with progress.listening(crash), pytest.raises(fxkiln.CompileError, match="signal 11") as caught:
        graph.lower(cache=False)
    assert f"reproduce: {caught.value.command}" in str(caught.value)
    assert "torch.aten.relu" in Path(caught.value.reproducer, "input.mlir").read_text()
    again = subprocess.run(
        ["sh", Path(caught.value.reproducer, "reproduce.sh")], capture_output=True, text=True
    )
    assert (again.returncode, again.stderr) == (0, "")
    assert "stream.executable" in again.stdout
    assert "stream.executable" in graph.lower(cache=False).mlir


def test_an_iree_failure_quotes_iree_and_its_command_fails_the_same_way():
    mlir = b'func.func @main() -> !torch.int { %0 = torch.operator "torch.unknown"() : () -> !torch.int\n'
    with pytest.raises(fxkiln.CompileError, match="failed to legalize") as caught:
        driver.run_iree(mlir + b"return %0 : !torch.int }", ["--iree-hal-target-device=local"])
    again = subprocess.run(caught.value.command, shell=True, capture_output=True, text=True)
    assert again.returncode != 0
    assert "failed to legalize" in again.stderr


@pytest.mark.parametrize(
    ("flag", "message"), [("--iree-no-such-flag", "no-such-flag"), ("--iree-cuda-target=sm_80", "target=")]
)
def test_bad_iree_flags_are_usage_errors(graph, flag, message):
    with pytest.raises(fxkiln.UsageError, match=message):
        graph.lower().compile(iree_flags=[flag])


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_an_interrupted_compile_leaves_no_child_and_keeps_the_old_output(tmp_path, number):
    (output := tmp_path / "out" / "m.vmfb").parent.mkdir()
    output.write_text("old")
    source = Path(__file__).parents[2] / "examples" / "mlp_block.txt"
    command = [sys.executable, "-m", "fxkiln.tools.cli", "compile", source, "-o", output, "--no-cache"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:

        def compiling():
            assert process.poll() is None, process.stderr.read()
            found = children(process.pid)
            return found if any("iree-compile" in line for line in found.values()) else None

        started = wait_for(compiling)
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    if number == signal.SIGKILL:
        wait_for(lambda: not any(map(is_alive, started)))
    assert not any(map(is_alive, started))
    assert (os.listdir(output.parent), output.read_text()) == (["m.vmfb"], "old")
