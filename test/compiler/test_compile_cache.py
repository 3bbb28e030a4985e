"""The on-disk compile cache."""

import inspect
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fxkiln
from fxkiln._compiler import cache, pool


@pytest.fixture(autouse=True)
def directory(monkeypatch, tmp_path):
    monkeypatch.setenv("FXKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FXKILN_CACHE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def jobs(monkeypatch):
    """The names of the jobs that the worker is given."""
    names, run = [], pool.run
    monkeypatch.setattr(pool, "run", lambda job, *a, **k: names.append(job) or run(job, *a, **k))
    return names


def test_a_hit_in_a_new_process_with_other_weights_runs_neither_the_passes_nor_iree(run_python):
    script = inspect.cleandoc("""
        import sys, torch, fxkiln
        from fxkiln._compiler import pool
        torch.manual_seed(int(sys.argv[1]))
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)), torch.randn(2, 8)
        module = fxkiln.compile(model, (x,))
        torch.testing.assert_close(module(x), model(x), atol=1e-4, rtol=0)
        print(pool.peak_bytes() > 0, len(module.report.dispatches) > 0)
    """)
    assert [run_python(script, seed).split() for seed in (0, 1)] == [["True", "True"], ["False", "True"]]


def test_the_key_covers_graph_target_and_options(jobs, monkeypatch):
    def is_hit(shift=1, size=4, **options):
        jobs.clear()
        fxkiln.capture(lambda x: x + shift, (torch.zeros(size),)).lower(**options)
        return not jobs

    assert [is_hit(), is_hit()] == [False, True]
    assert not is_hit(shift=2)
    assert not is_hit(size=5)
    assert not is_hit(target="cpu:x86-64-v2")
    assert not is_hit(tf32=True)
    assert not is_hit(cache=False)
    assert is_hit()
    monkeypatch.setenv("FXKILN_CACHE", "0")
    assert not is_hit()


def test_the_key_covers_the_source_of_the_passes(tmp_path, run_python):
    package = tmp_path / "site" / "fxkiln"
    shutil.copytree(Path(fxkiln.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def key():
        code = "from fxkiln._compiler import cache; print(cache.key('graph'))"
        return run_python(code, env={"PYTHONPATH": str(package.parent)})

    before = key()
    assert key() == before
    with (package / "passes" / "driver.py").open("a") as file:
        file.write("# An edit.\n")
    assert key() != before


@pytest.mark.parametrize(
    "damage", [lambda d: b"", lambda d: d[:-1], lambda d: d.replace(b"cache 1", b"cache 0")]
)
def test_a_damaged_entry_is_rebuilt(directory, damage):
    cache.fetch_or_build("a", lambda: b"first")
    (entry,) = directory.iterdir()
    assert entry.read_bytes().startswith(b"fxkiln cache 1\n")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch_or_build("a", lambda: b"second") == b"second"
    assert cache.fetch_or_build("a", lambda: b"third") == b"second"


def test_the_least_recently_used_entries_go_first(directory, monkeypatch):
    monkeypatch.setenv("FXKILN_CACHE_MB", "1")
    for age, name in enumerate("abc"):
        cache.fetch_or_build(name, lambda: bytes(300_000))
        os.utime(directory / f"{name}.entry", (age, age))
    (directory / "notes.txt").write_text("not the cache's")
    cache.fetch_or_build("a", pytest.fail)
    cache.fetch_or_build("d", lambda: bytes(300_000))
    assert sorted(os.listdir(directory)) == ["a.entry", "c.entry", "d.entry", "notes.txt"]


def test_processes_that_write_and_evict_at_once_read_only_whole_entries(run_python):
    script = """
        from fxkiln._compiler import cache
        for n in range(300):
            payload = bytes([n % 7]) * 100_000
            assert cache.fetch_or_build(str(n % 7), lambda: payload) == payload
        print("done")
    """
    with ThreadPoolExecutor(3) as threads:
        printed = threads.map(lambda _: run_python(script, env={"FXKILN_CACHE_MB": "0.4"}), range(3))
    assert list(printed) == ["done\n"] * 3


def test_a_cache_that_cannot_be_written_does_not_fail_a_compile(directory):
    directory.write_text("a file, not a directory")
    assert cache.fetch_or_build("a", lambda: b"built") == b"built"
