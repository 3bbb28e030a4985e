"""What happens to a dump between PyTorch and fxkiln. Each function gives text or bytes."""

import html
import json
import re
import subprocess
import sys
import textwrap

import black


def each_line(prefix):
    def damage(text):
        lines = text.split("\n")
        return "\n".join((prefix.format(n=n, ms=97 + n) + line).rstrip() for n, line in enumerate(lines, 1))

    return damage


def two_ranks(text):
    other = "[rank1]:W0820 05:19:53.902000 8 torch/_logging.py:12] something = else"
    ours = each_line("[rank0]:I0820 05:19:53.902000 7 torch/_dynamo/output_graph.py:1667] [!0/3/0_1] ")(text)
    return ours.replace("\n", f"\n{other}\n")


def notebook(text):
    own_code = ["class Net(nn.Module):\n", "    def forward(self, x):\n", "        return self.fc(x)\n"]
    output = {"name": "stdout", "output_type": "stream", "text": text.splitlines(keepends=True)}
    cell = {"cell_type": "code", "metadata": {}, "outputs": [output], "source": own_code}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=1)


def diff(text):
    lines = text.strip("\n").split("\n")
    body = [f"-    gone = {n}\n+{line}" if n % 3 == 1 else f" {line}" for n, line in enumerate(lines)]
    return "--- a/graph\n+++ b/graph\n@@ -1,9 +1,9 @@\n" + "\n".join(body) + "\n"


def formatted_by(formatter, width):
    """The Python in a text goes through the formatter. A listing, a table or MLIR stays as it is."""

    def damage(text):
        plain = re.sub(r"\x1b\[\d+m", "", text).replace("class <lambda>", "class GraphModule")
        code = re.search(r"(?ms)^(?: *class |def forward|import |from ).*?(?=^Graph signature|\Z)", plain)
        if code is None or "def forward" not in code[0]:
            return text
        return plain[: code.start()] + formatter(textwrap.dedent(code[0]), width) + plain[code.end() :]

    return damage


def with_black(code, width):
    return black.format_str(code, mode=black.Mode(line_length=width))


def with_ruff(code, width):
    command = [sys.executable, "-m", "ruff", "format", "--isolated", f"--line-length={width}", "-"]
    return subprocess.run(command, input=code, capture_output=True, text=True, check=True).stdout


def wrapped(text, width=100):
    """As a terminal shows it. A table's padding does not survive that."""
    if text.startswith("opcode"):
        return text
    lines = re.sub(r"\x1b\[\d+m", "", text).split("\n")
    return "\n".join(
        line[at : at + width].rstrip() for line in lines for at in range(0, len(line) or 1, width)
    )


def without_comments(text):
    return re.sub(r"(?m)^ *# .*\n", "", text)


DAMAGES = {
    "none": lambda text: text,
    "log_2_0": lambda text: "[aot_autograd.py:1665 DEBUG] " + text.lstrip("\n"),
    "log_2_1": each_line(
        "[2023-10-31 11:41:37,{ms}] [8/0] torch._functorch.aot_autograd.__aot_graphs: [INFO] "
    ),
    "log_2_5": each_line("V0123 10:01:52.787000 3104603 torch/fx/passes.py:1291] [0/0] [__graph_code] "),
    "log_two_ranks": two_ranks,
    "log_json": lambda text: json.dumps({"level": "INFO", "message": text, "pid": 3}) + "\n",
    "trace_payload": lambda text: (
        'V0318 16:58:12.219000 3 a.py:1] {"has_payload": "f0"}\n' + each_line("\t")(text)
    ),
    "fence": lambda text: f"It fails with:\n```python\n$ cat graph.txt\n{text}\n```\nAny ideas?\n",
    "tilde_fence": lambda text: f"~~~\n{text}\n~~~",
    "quote": each_line("> > "),
    "comment": each_line("# "),
    "line_numbers": each_line("{n:6}\t"),
    "rst": lambda text: ".. code-block::\n\n" + each_line("    ")(text) + "\n\nNext section\n------------\n",
    "docstring": lambda text: f'def test():\n    """\n{text}\n"""\n',
    "string_repr": lambda text: f">>> gm.code\n{text!r}\n",
    "page": lambda text: (
        f"Skip to content\nRaw\ngraph.txt\n{text}\nSign up for free to join this conversation"
    ),
    "html": lambda text: f'<pre class="code"><code>{html.escape(text)}</code></pre>',
    "notebook": notebook,
    "diff": diff,
    "colour": lambda text: re.sub(r"(?m)^(.+)$", "\x1b[32m\\1\x1b[0m", text),
    "no_indentation": lambda text: re.sub(r"(?m)^ +", "", text),
    "no_comments": without_comments,
    "no_break_spaces": lambda text: text.replace("  ", " \u00a0"),
    "double_spaced": lambda text: text.replace("\n", "\n\n"),
    "markdown_escapes": lambda text: re.sub(r"(?<!\x1b)([_*\[\]<>])", r"\\\1", text),
    # Narrow lines break as the long names of a real model make wide ones do.
    "black": formatted_by(with_black, 60),
    "black_narrow": formatted_by(with_black, 16),
    "ruff_narrow": formatted_by(with_ruff, 24),
    "terminal_width": wrapped,
    "crlf_bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf_16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf_16_unmarked": lambda text: text.encode("utf-16-be"),
}
