"""The examples in the README and the usage page, run as they are written."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

from fxkiln.tools import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PROGRAMS = {"fxkiln": cli.main, "fxkiln-compile": cli.compile_main}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/usage.md",
        "docs/precision.md",
        pytest.param("docs/tuning.md", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run_in_order(page, command, examples):
    Path("examples").symlink_to(examples)
    blocks = re.findall(r"(?s)```(sh|python)\n(.*?)```", (ROOT / page).read_text())
    assert {language for language, _ in blocks} == {"sh", "python"}
    for language, text in blocks:
        if language == "python":
            exec(text, {})
            continue
        for program, *words in (shlex.split(line, comments=True) for line in text.splitlines()):
            if program in PROGRAMS:
                command(*words, program=PROGRAMS[program])
            elif program.startswith("iree-"):
                subprocess.run([Path(sysconfig.get_path("scripts"), program), *words], check=True)
            elif program != "source":
                # The scripts are what starts these tests, and the benchmarks have tests of their own.
                assert os.access(ROOT / (words[0] if program == "python" else program), os.R_OK)


def test_the_deployment_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "python/runtime")
    names = {}
    for text in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text()):
        exec(text, names)
    want = names["model"](names["torch"].ones(3, 64)).detach().numpy()
    assert names["scores"] == pytest.approx(want, abs=1e-5)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {link}#{anchor}"


def test_every_script_and_test_folder_that_a_command_names_exists():
    for page in PAGES:
        for path in re.findall(
            r"\b(?:python|pytest|-m slow) ((?:test|benchmarks|examples)/[\w/.]+)", page.read_text()
        ):
            assert (ROOT / path).exists(), f"{page.name} names {path}"
