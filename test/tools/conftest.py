"""Runs the command line inside the test's process, which saves importing torch each time."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from fxkiln.tools import cli


@dataclass
class Outcome:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `fxkiln WORDS` in an empty directory, and asserts its exit status."""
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
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def factories():
    return Path(__file__).parent / "Inputs" / "factories.py"
