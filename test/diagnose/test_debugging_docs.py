"""Each command in docs/debugging.md prints what the page shows. "..." there stands for any text."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_commands_print_what_the_page_shows(command):
    Path("examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"(?s)```console\n(.*?)```", (ROOT / "docs" / "debugging.md").read_text())
    sessions = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks))
    assert len(sessions) > 5
    for line, shown in sessions:
        printed = command(line, status=int("FAIL" in shown)).out.replace(f"{Path.cwd()}/", "")
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), printed
    assert "pow_1" in Path("report.html").read_text()
