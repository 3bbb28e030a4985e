"""Loads map what the first one packed. Whatever becomes of that file, the results are right."""

import errno
import os
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fxkiln
from fxkiln._runtime import archive, packed

IDS = np.arange(6) * 7


def model_of(seed):
    """The table is large enough to be mapped as it is, and the layers' weights to be worth a packed file."""
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(4100, 1024), torch.nn.Linear(1024, 1100), torch.nn.Linear(1100, 8)
    return torch.nn.Sequential(*layers).requires_grad_(False)


@pytest.fixture(scope="module")
def models():
    return model_of(0), model_of(1)


@pytest.fixture(scope="module")
def compiled(models):
    return fxkiln.capture(models[0], (torch.tensor(IDS),)).lower().compile()


@pytest.fixture
def path(compiled, tmp_path):
    compiled.save(tmp_path / "m.vmfb")
    return tmp_path / "m.vmfb"


@pytest.fixture
def check(models, assert_close):
    return lambda module, seed=0: assert_close(module(IDS), models[seed](torch.tensor(IDS)).numpy())


def beside(path):
    return Path(f"{path}.packed")


def times_mapped(path):
    return Path("/proc/self/maps").read_text().count(f"{beside(path)}\n")


def test_loads_map_one_file_that_the_first_wrote(path, check):
    path.with_suffix(".irpa").chmod(0o640)
    first = fxkiln.load(path)
    written = beside(path).stat()
    second = fxkiln.load(path, threads=1)
    check(first), check(second)
    assert times_mapped(path) == 2 and beside(path).stat() == written
    assert written.st_mode & 0o777 == 0o640

    contents = beside(path).read_bytes()
    beside(path).unlink()
    check(first), check(fxkiln.load(path))
    assert beside(path).read_bytes() == contents


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 0x40]) + data[position + 1 :]


def test_a_damaged_file_is_made_again(path, check):
    fxkiln.load(path)
    good = beside(path).read_bytes()
    index = len(good) - len(good.rpartition(b"fxkiln:packed")[2]) - 100
    places = [0, 33, 72, len(good) // 2 + 3, *range(index, len(good), 23)]
    for damaged in (
        b"",
        good[:-9],
        good[: len(good) // 2],
        bytes(len(good)),
        *(flip(good, n) for n in places),
    ):
        beside(path).unlink()
        beside(path).write_bytes(damaged)
        check(fxkiln.load(path))
    beside(path).write_bytes(flip(good, len(good) // 2))
    fxkiln.load(path)
    assert beside(path).read_bytes() == good


def test_a_stale_file_is_not_used(path, compiled, models, check):
    old = fxkiln.load(path)
    compiled.load(weights=models[1].state_dict()).save(path)
    check(fxkiln.load(path), 1)
    check(old)
    # The same weights, which another target packs in other panels.
    fxkiln.capture(models[1], (torch.tensor(IDS),)).lower("cpu:x86-64").compile().save(path)
    check(fxkiln.load(path), 1)


def test_another_checkpoint_leaves_the_file_alone(path, models, check, tmp_path):
    save_file(models[1].state_dict(), tmp_path / "other.safetensors")
    fxkiln.load(path)
    written = beside(path).stat()
    check(fxkiln.load(path, weights=tmp_path / "other.safetensors"), 1)
    check(fxkiln.load(path, weights=models[1].state_dict()), 1)
    assert beside(path).stat().st_mtime_ns == written.st_mtime_ns


def test_a_module_without_weights_shares_those_of_its_latest_checkpoint(compiled, models, check, tmp_path):
    with open(path := tmp_path / "bare.vmfb", "wb") as file:
        compiled._program.write(file)
    for seed in (0, 0, 1):
        save_file(models[seed].state_dict(), tmp_path / "w.safetensors")
        module = fxkiln.load(path, weights=tmp_path / "w.safetensors")
        check(module, seed)
        assert times_mapped(path)
        del module


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_file_that_cannot_be_written_is_a_warning(path, check, monkeypatch, code):
    def fail(file, *_):
        file.write(b"IRPA")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(archive, "write", fail)
    with pytest.warns(UserWarning, match=os.strerror(code)):
        check(fxkiln.load(path))
    assert sorted(os.listdir(path.parent)) == ["m.irpa", "m.vmfb"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_serves_the_file_that_it_has(path, check):
    for has_file in (False, True):
        path.parent.chmod(0o555)
        try:
            with (
                pytest.warns(UserWarning, match="denied") if not has_file else np.testing.assert_no_warnings()
            ):
                check(module := fxkiln.load(path))
            assert times_mapped(path) == has_file
        finally:
            path.parent.chmod(0o755)
        del module
        fxkiln.load(path)


def test_a_disk_without_room_is_not_filled(path, check, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: mock.Mock(f_bavail=9, f_frsize=1))
    with pytest.warns(UserWarning, match="No space"):
        check(fxkiln.load(path))
    monkeypatch.setenv("FXKILN_PACKED", "0")
    monkeypatch.setattr(packed, "PackedFile", None)
    check(fxkiln.load(path))


def test_damaged_weights_are_refused_wherever_they_would_be_read(path, check, tmp_path):
    fxkiln.load(path)
    weights = path.with_suffix(".irpa")
    good, stored = weights.read_bytes(), archive.contents_at(weights)
    weights.write_bytes(flip(good, stored["0.weight"].offset + 3))
    with pytest.raises(fxkiln.LoadError, match=r"checksum of 0\.weight"):
        fxkiln.load(path)

    weights.write_bytes(flip(good, stored["1.weight"].offset + 3))
    check(module := fxkiln.load(path))
    with pytest.raises(fxkiln.LoadError, match="damaged"):
        module.save(tmp_path / "copy.vmfb")
    beside(path).unlink()
    with pytest.raises(fxkiln.LoadError, match=r"checksum of 1\.weight"):
        fxkiln.load(path)


def test_a_file_that_is_overwritten_while_in_use_fails_the_call(path):
    module = fxkiln.load(path)
    beside(path).write_bytes(b"")
    with pytest.raises(fxkiln.LoadError, match="overwritten"):
        module(IDS)


def test_irees_own_tool_packs_at_the_first_call(path, models, assert_close, tmp_path):
    np.save(tmp_path / "x.npy", IDS)
    files = [f"--module={path}", f"--parameters=model={path.with_suffix('.irpa')}"]
    tool = Path(sysconfig.get_path("scripts"), "iree-run-module")
    subprocess.run(
        [tool, *files, "--function=main", "--input=@x.npy", "--output=@y.npy"], cwd=tmp_path, check=True
    )
    assert_close(np.load(tmp_path / "y.npy"), models[0](torch.tensor(IDS)).numpy())
