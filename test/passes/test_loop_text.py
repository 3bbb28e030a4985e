"""The loop IR's text: what a person may write, what is refused and where, and fxkiln-opt on saved files."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from iree.compiler import ir
from round_trip import resumed

import fxkiln
from fxkiln.pipelines import saved, stages
from fxkiln.tools import opt

HERE = Path(__file__).parent
DUMP = HERE.parents[1] / "examples" / "mlp_block.txt"


@pytest.fixture(autouse=True)
def context():
    with ir.Context(), ir.Location.unknown():
        yield


def reprinted(text):
    return saved.write(resumed(text))


def storing(value, dtype="f32"):
    """The value is on line 5."""
    return f"""def main(x: f32[8], at: i64[8], h: f16[n]):
    n = size()
    y = output({dtype}[8])
    with Map([i < 8]):
        y[i] = {value}
    return y"""


@pytest.mark.parametrize(
    ("written", "printed", "dtype"),
    [
        ("2 * x[i] - (1 - x[0])", "x[i] * 2.0 - (1.0 - x[0])", "f32"),
        ("-(-x[i]) / -inf", "-(-x[i]) / -inf", "f32"),
        ("x[i] * 0.1 + nan", "x[i] * 0.1 + nan", "f32"),
        ("-0.0", "-0.0", "f32"),
        ("select(x[i] > 0, f32(1), 2)", "select(0.0 < x[i], f32(1.0), 2.0)", "f32"),
        ("guarded(i < n, h[i], 0)", "guarded(i + 1 <= n, h[i], 0.0)", "f32"),
        ("f16(f32(f64(x[(i + 3) % 8])))", "f16(f32(f64(x[(i + 3) % 8])))", "f32"),
        ("x[7 - i // 2 - min(i, 3)]", "x[7 - i // 2 - min(i, 3)]", "f32"),
        ("x[lookup(at[i] + 1, 8)]", "x[lookup(at[i] + 1, 8)]", "f32"),
        ("(x[0] < x[1]) == (x[2] <= x[3])", "(x[0] < x[1]) == (x[2] <= x[3])", "bool"),
        ("~(x[i] != 0)", "(x[i] != 0.0) ^ True", "bool"),
        ("shl(bitcast(x[i], u32), 1) & 4294967295", "shl(bitcast(x[i], u32), 1) & 4294967295", "u32"),
        ("at[i] / 3 + i * n", "at[i] / 3 + index(i * n)", "i64"),
    ],
)
def test_an_expression_prints_in_one_form(written, printed, dtype):
    text = reprinted(storing(written, dtype))
    assert f"        y[i] = {printed}\n" in text
    assert reprinted(text) == text


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("x[i] +", "invalid syntax"),
        ("x[j]", "j is not defined"),
        ("z[i]", "no buffer z"),
        ("x", "a buffer is read as"),
        ("x[i, 0]", "x has rank 1, not 2"),
        ("x[at[i]]", "expected an index"),
        ("x[i // 0]", "a divisor must be positive"),
        ("x[i] + at[i]", "operands of one type, not f32 and i64"),
        ("x[i] & x[0]", "and is not defined on f32"),
        ("f32(at[i] + 0.5)", "not of type i64"),
        ("f32(u8(256))", "not of type u8"),
        ("exp(1.0)", "needs a type"),
        ("exp(x[i], x[i])", "exp takes 1 operand, not 2"),
        ("exp()", "exp takes 1 operand, not 0"),
        ("bitcast(x[i], f64)", "cannot be taken as f64"),
        ("select(x[i], x[0], 2.0)", "takes a bool"),
        ("x[lookup(x[i], 8)]", "lookup takes an i64"),
        ("x[i] ** 2", "not an expression of the loop IR"),
        ("open('marker', 'w')", "no operation open"),
        ("__import__('os').mkdir('marker')", "not an expression of the loop IR"),
        ("x[" + "9" * 30 + "]", "too large"),
        ("(" * 300 + "x[i]" + ")" * 300, "too many nested"),
        ("x[i]" + " + x[i]" * 100_000, "nested too deeply"),
        ("x[i] \0", "null byte"),
    ],
    ids=lambda value: value[:30].replace("\0", ""),
)
def test_a_bad_expression_is_refused_with_its_line(command, value, reason):
    Path("bad.loops").write_text(storing(value))
    assert re.match(
        rf"fxkiln-opt: bad.loops:5: .*{reason}", command("bad.loops", program=opt.main, status=2).err
    )
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("old", "new", "line", "reason"),
    [
        ("def main", "import os\ndef main", 1, "expected a function"),
        ("def main", 'Pipeline(target="tpu")\ndef main', 1, "unknown target"),
        ("def main", 'Pipeline(after="fuse-gelu")\ndef main', 1, "no loop IR after fuse-gelu"),
        ("def main", 'Pipeline(after="nowhere")\ndef main', 1, "no stage 'nowhere'"),
        ("def main", 'Pipeline(options=Options(skip=["emit-kernels"]))\ndef main', 1, "cannot be skipped"),
        ("x: f32[8]", "x", 1, "x needs a type"),
        ("x: f32[8]", "x: f31[8]", 1, "expected a type"),
        ("x: f32[8]", "x: f32[-8]", 1, "cannot be negative"),
        ("size()", "size(least=1)", 2, "size takes minimum="),
        ("y = output", "x = output", 3, "x is already declared"),
        ("output(f32[8])", "output(f32[8], order=0)", 3, "expected a list"),
        ("output(f32[8])", "output(f32[8], colour=0)", 3, "Buffer has no field colour"),
        ("output(f32[8])", 'literal(f32[8], data="xyz")', 3, "hexadecimal"),
        ("Map(", "Nest(", 4, "expected one of Attention"),
        ("Map([i < 8])", "Map([i < 8, i < 4])", 4, "i is already defined"),
        ("Map([i < 8])", "Map([i < 8, j < i])", 4, "depend on a loop"),
        ("Map([i < 8])", "Map([i < 8], at_load=1)", 4, "True or False"),
        ("Map([i < 8])", "Reduce([i < 8], [])", 4, "Reduce needs its reduction"),
        ("Map([i < 8])", "Map([i < 8], plan=CpuMapPlan())", 4, "CpuMapPlan needs its width"),
        ("y[i] = x[i]", "y[i] += x[i]", 5, "cannot stand in Map"),
        ("    return y", "", 4, "must end with return"),
        ("return y", "return y\ndef main():\n    return", 7, "already a function main"),
    ],
)
def test_a_bad_statement_is_refused_with_its_line(old, new, line, reason):
    with pytest.raises(fxkiln.ReadError, match=reason) as caught:
        resumed(storing("x[i]").replace(old, new))
    assert caught.value.line == line


@pytest.mark.parametrize(
    ("data", "line"), [(b"", 1), (b"# nothing\n", 1), (b"\n\n\xff", 3), (b"what is this?", 1)]
)
def test_a_file_with_no_program_is_refused(command, data, line):
    Path("bad.loops").write_bytes(data)
    assert f"bad.loops:{line}: " in command("bad.loops", program=opt.main, status=2).err


def test_a_polynomial_cannot_fill_the_memory():
    squares = "".join(f"p{n + 1} = p{n} * p{n}\n        " for n in range(40))
    with pytest.raises(fxkiln.ReadError, match="too large"):
        resumed(storing("x[p40]").replace("y[i] =", f"p0 = i + n + i // 2\n        {squares}y[i] ="))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(command, encoding):
    Path("a.loops").write_text(storing("x[i]") + "\n", encoding, newline="\r\n")
    assert command("a.loops", program=opt.main).out == reprinted(storing("x[i]")) + "\n"


def test_damaged_text_is_read_or_refused_with_a_line():
    pick, read = random.Random(0), 0
    functions = [
        re.findall(r"\w+|\s+|.", function)
        for path in sorted(HERE.glob("*.loops"))
        for function in re.findall(r"(?ms)^def .*?^    return.*?$", path.read_text())
    ]
    for _ in range(1500):
        tokens = list(pick.choice(functions))
        for place in pick.sample(range(len(tokens)), pick.choice([1, 1, 2])):
            alike = [token for token in pick.choice(functions) if token.isalnum() == tokens[place].isalnum()]
            tokens[place] = pick.choice(["", "0", pick.choice(tokens), *pick.sample(alike, 4)])
        try:
            text = reprinted("".join(tokens))
        except fxkiln.ReadError as error:
            assert 1 <= error.line <= "".join(tokens).count("\n") + 1
        else:
            assert reprinted(text) == text
            read += 1
    assert 50 < read < 1000


@pytest.mark.parametrize(
    "step", ["a{0} * a{0} + 1.0", "sin(a{0})", "x[lookup(i64(a{0}), 8) // 2 + lookup(i64(a{0}), 8) % 2]"]
)
def test_the_text_grows_as_the_graph_does(step):
    def length(count):
        chain = "".join(f"a{n + 1} = {step.format(n)}\n        " for n in range(count))
        text = reprinted(storing(f"a{count}").replace("y[i] =", f"a0 = x[i]\n        {chain}y[i] ="))
        assert reprinted(text) == text
        return len(text)

    assert length(400) < 2.2 * length(200)


def test_names_that_collide_are_kept_apart():
    text = reprinted(
        storing("x[m] + x[m_] + h[n - 1]").replace("[i < 8]", "[m < 8, m_ < 2]").replace("y[i]", "y[m]")
    ).replace("example=64", 'example=64, name="m"')
    assert "def main(x: f32[8], at: i64[8], h: f16[m]):" in reprinted(text)
    assert "y[m_] = x[m_] + x[m__] + h[m - 1]" in reprinted(text)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("cpu:x86-64-v3", ["fuse-gelu", "inline-maps:2", "fuse-nodes", "fuse-windows", "generate-kernels"]),
        ("cuda:sm_80", ["winograd", "choose-plans"]),
        pytest.param("cpu:x86-64-v3", stages.all_stages(), marks=pytest.mark.slow),
    ],
)
def test_compile_to_any_pass_and_go_on(command, target, names):
    """The file remembers the target and the options."""
    flags = ["--target", target, "--skip", "fuse-nodes", "--tf32"]
    module = command("compile", DUMP, *flags, "--compile-to", "stream").out
    own = [*stages.stages_of(target.partition(":")[0]), stages.KERNELS]
    for name in names:
        said = command("compile", DUMP, *flags, "--compile-to", name, "-o", "a.loops").err
        assert ("has no pass" in said) == (name not in own)
        assert command("a.loops", program=opt.main).out == Path("a.loops").read_text(), name
        assert command("a.loops", "--pipeline", program=opt.main).out == module, name


def test_a_saved_file_under_fxkiln_opt(command):
    def run(*words, status=0):
        return command(*words, program=opt.main, status=status)

    command("compile", DUMP, "--compile-to", "inline-maps", "--origins", "-o", "first.loops")
    first = Path("first.loops").read_text()
    assert 'after="inline-maps"' in first and "mlp_block.txt:" in first
    assert run("first.loops").out == first
    assert 'after="inline-maps:2"' in run("first.loops", "--inline-maps").out
    assert "takes the torch dialect" in run("first.loops", "--fuse-gelu", status=2).err

    # Until a back end's own pass has run, a file serves any target. Sets of strings do not order the code.
    module = run("first.loops", "--pipeline", "cuda:sm_80").out
    words = [sys.executable, "-m", "fxkiln.tools.opt", "-", "--target=cuda:sm_80", "--generate-kernels"]
    child = subprocess.run(["env", "PYTHONHASHSEED=7", *words], input=first, capture_output=True, text=True)
    assert child.stdout == module
    Path("late.loops").write_text(run("first.loops", "--compile-to", "pack-operands").out)
    assert "is for cpu alone" in run("late.loops", "--pipeline", "cuda", status=2).err


def test_every_pass_has_a_lit_test():
    tested = {path.stem.replace("_", "-") for pattern in ("*.loops", "*.mlir") for path in HERE.glob(pattern)}
    assert {name.partition(":")[0] for name in stages.all_stages()} <= tested
