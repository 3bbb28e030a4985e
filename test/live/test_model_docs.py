"""The Python examples of docs/models.md run, and the scripts that the pages name exist."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_python_examples_run_in_order():
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/models.md").read_text())
    scope = {}
    for block in blocks:
        exec(block, scope)
    assert scope["model"][0].weight.grad is not None


def test_the_scripts_exist():
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("models.md", "operators.md"))
    scripts = re.findall(r"(?m)^python (\S+)", pages)
    assert scripts
    assert [script for script in scripts if not (ROOT / script).is_file()] == []
