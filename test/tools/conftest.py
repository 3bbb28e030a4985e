"""Where the inputs of the commands are."""

from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def factories():
    return Path(__file__).parent / "Inputs" / "factories.py"
