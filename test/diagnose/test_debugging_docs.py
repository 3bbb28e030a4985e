"""The pages on debugging and on passes show what their commands print. "..." there stands for any text."""

import re
from pathlib import Path

from fxkiln.pipelines import stages

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text()


def run_commands_of(name, command):
    Path("examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"(?s)```console\n(.*?)```", page(name))
    sessions = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks))
    assert len(sessions) > 5
    for line, shown in sessions:
        printed = command(line, status=int("FAIL" in shown)).out.replace(f"{Path.cwd()}/", "")
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), printed


def test_debugging(command):
    run_commands_of("debugging.md", command)
    assert "pow_1" in Path("report.html").read_text()


def test_walkthrough(command):
    run_commands_of("walkthrough.md", command)


def test_the_example_of_the_loop_ir_prints_back(command):
    Path("a.loops").write_text(example := re.search(r"(?s)```text\n(.*?)```", page("loop-ir.md"))[1])
    assert command("fxkiln-opt a.loops").out == example
    assert "@main: kernel: rows" in command("fxkiln-opt a.loops --pipeline --explain").out


def test_the_table_of_passes_is_the_lists():
    rows = re.findall(r"(?m)^\| `([\w:-]+)` \| (yes |)\|", page("architecture.md"))
    optional = stages.optional_passes()
    assert rows == [(name, "yes " * (name.partition(":")[0] in optional)) for name in stages.all_stages()]
