"""Bad files get one message with a cause and a line, and no file makes the reader run anything."""

import gzip
import io
import pickle
import re
import sys

import pytest
import safetensors.torch
import torch
from dump_damage import DAMAGES
from dump_printers import PRINTERS, RandomModel, random_arguments

import fxkiln
from fxkiln._graph.nodes import unsupported_ops_error
from fxkiln._sources.dumps import ReaderFault, limits, list_graphs, read, read_text, targets


def code(*statements):
    return "\n".join(
        ['def forward(self, x: "f32[2, 3]"):', *(f"    {line}" for line in statements), "    return x"]
    )


def refusal(text, **options):
    with pytest.raises(fxkiln.Error) as caught:
        read_text(text, name="dump.txt", **options)
    assert not isinstance(caught.value, ReaderFault)
    return caught.value


@pytest.mark.parametrize(
    "data, cause, line",
    [
        (b"", "empty", 1),
        (b" \r\n\n", "empty", 1),
        (bytes(range(256)) * 4, "binary", 1),
        (gzip.compress(code().encode()), "decompress", 1),
        (pickle.dumps([1]), "never loaded", 1),
        (b"\x08\x0a\x12\x07pytorch\n" + code().encode(), "an ONNX model", 1),
        (safetensors.torch.save({"w": torch.ones(2)}), "Give it with --weights", 1),
        (b"\n\nDear reader,\n", "unknown format", 3),
        (b"module {\n  func.func @f(%x: tensor<2xf32>) {\n    return\n  }\n}", "not in the torch dialect", 1),
        (code("y = x + 1", "...", "z = y + 1"), "truncated: statements are left out", 3),
        (code("y = torch.add(x, lost)"), "truncated: lost is used but never defined", 2),
        (code("y = torch.add(x,"), "truncated", 2),
        (code("y = x +"), "cannot parse", 2),
        ("def forward(self, x", "truncated", 1),
        (code().replace("2, 3", "-1*s1, 3"), "x has a negative size", 1),
        (code().replace("3]", "3][-1, 1]cpu"), "no tensor has the strides", 1),
        (
            code("y = torch.ops.aten.sum.dim_IntList(x, axes)").replace("):", ", axes):"),
            "list of integers",
            2,
        ),
        (code("y = x + 1", "z = torch.ops.aten.mm.default(y, y)"), "z: aten.mm", 3),
        (code('y: "f32[2, 4]" = torch.ops.aten.neg.default(x)').replace("return x", "return y"), "y: ", 2),
        (code("y = x + torch.Tensor(size=[3], dtype=torch.float32)"), "left out the values", 2),
        (
            "While executing %y : [num_users=1] = call_method[target=neg](args = (%x,), kwargs = {})",
            "truncated",
            1,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_cause_and_line(data, cause, line):
    if isinstance(data, str):
        data = data.replace("return x", "return z") if "z = torch" in data else data
    error = refusal(data)
    assert (error.exit_status, error.source, error.line) == (2, "dump.txt", line)
    assert cause in str(error)


@pytest.mark.parametrize(
    "printer", ["readable", "aten_listing", "aten_table", "exported", "repro_after_aot", "mlir"]
)
def test_every_cut_is_refused_or_changes_nothing(printer, assert_close):
    model, args = RandomModel(3), random_arguments(3)
    printed = PRINTERS[printer](model, args)
    refused = 0
    for end in range(0, len(printed.text), 23):
        try:
            graph = read_text(printed.text[:end], shapes=printed.shapes)
        except fxkiln.ReadError as error:
            refused += 1
            assert 1 <= error.line <= printed.text[:end].count("\n") + 1
        else:
            assert_close(graph.evaluate(args).outputs, model(*args))
    assert refused > 20


@pytest.mark.parametrize("damage", DAMAGES)
def test_errors_point_at_the_line_of_the_original_file(damage):
    data = DAMAGES[damage](code("y = torch.ops.aten.neg.default(x)", "z = torch.add(y, absent)") + "\n")
    text = (
        data
        if isinstance(data, str)
        else data.decode({"u": "utf-16", "c": "utf-8"}[damage[0]] + "-be" * ("un" in damage))
    )
    assert "torch.add" in text.split("\n")[refusal(data).line - 1]


@pytest.mark.parametrize(
    "statement",
    [
        "y = __import__('os').mkdir(PATH)",
        "y = open(PATH, 'w')",
        "y = exec('import os')",
        "y = torch.save(x, PATH)",
        "y = torch.load(PATH)",
        "y = torch.from_file(PATH, True, 4)",
        "y = torch.ops.aten.from_file.default(PATH, True, 4)",
        "y = torch.ops.aten.save(x, PATH)",
        "y = torch.ops.load_library(PATH)",
        "y = torch.ops.debugprims.load_tensor.default(PATH, [1], [1])",
        "y = torch.nn.functional.importlib.import_module('this')",
        "y = torch.nn.functional.handle_torch_function(x, x)",
        "y = torch.os.mkdir(PATH)",
        "y = x.numpy().tofile(PATH)",
        "y = x.__class__",
        "y = getattr(x, '__reduce_ex__')",
        "y = x.untyped_storage()",
        "y = self.__class__.__init__",
        "y = getattr(self, 'a\"); open(1); (\"')",
        "y = [open(PATH, 'w') for _ in x]",
        "y = (lambda: 0)()",
        "import this",
    ],
)
def test_only_tensor_operations_are_allowed(statement, tmp_path):
    refusal(code(statement.replace("PATH", repr(str(tmp_path / "touched")))))
    assert not list(tmp_path.iterdir()) and "this" not in sys.modules


def test_no_allowed_aten_operation_takes_a_file_name():
    names = {name.partition(".")[0].removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()}
    allowed = [packet for name in names if (packet := targets.function(f"torch.ops.aten.{name}"))]
    strings = {
        argument.name
        for packet in allowed
        for schema in packet._schemas.values()
        for argument in schema.arguments
        if "str" in str(argument.type)
    }
    assert len(allowed) > 1000 and not [name for name in strings if "file" in name or "path" in name]


def test_keywords_and_names_stay_text():
    node = "%y : [num_users=1] = call_method[target=sum](args = (%x,), kwargs = {dim=open(1): 0})"
    listing = f"graph():\n%x : [num_users=1] = placeholder[target=x]\n{node}\nreturn y"
    assert "is not the name of an argument" in str(refusal(listing))
    graph = read_text(
        code("# File: '''\"); \x07open(1)", "getattr = x + 1", "torch_ = getattr.T", "x = torch_ * 2")
    )
    assert torch.equal(graph.reference([torch.zeros(2, 3)]).outputs[0], torch.full((3, 2), 2.0))


def test_every_foreign_operation_is_listed_with_its_line():
    error = refusal(
        code(
            "y = torch.ops.vendor.fused.default(x)",
            "z = torch.ops.higher_order.auto_functionalized(torch.ops._C.norm.default, input = y)",
        )
    )
    assert [(op.name.split()[0], op.location[:10]) for op in error.ops] == [
        ("vendor.fused.default", "dump.txt:2"),
        ("_C.norm.default", "dump.txt:3"),
    ]


def nested_calls(depth):
    levels = [
        f"{'  ' * level}class inner(torch.nn.Module):\n{'  ' * level} def forward(self, x: f32[1]):\n"
        + ("a = self.inner(x)\nb = self.inner(a)\nreturn b\n" if level < depth else "return x\n")
        for level in range(depth + 1)
    ]
    return "".join(levels)


@pytest.mark.parametrize(
    "text",
    [
        code("y = x.view(" + "[" * 40 + "]" * 40 + ")"),
        code("a = [x, x]", *["a = [a, a]"] * 30),
        code(*["x = x + 1"] * 1001),
        nested_calls(40),
        nested_calls(30),
        code().replace("2, 3", "1048576, 1048577"),
        code().replace("2, 3", "1, " * 33),
        (code() + "\n") * 51,
    ],
    ids=["nesting", "doubling", "nodes", "classes", "inlining", "elements", "rank", "graphs"],
)
def test_limits(text, monkeypatch):
    monkeypatch.setattr(limits, "NODES", 1000)
    monkeypatch.setattr(limits, "GRAPHS", 50)
    assert "more than" in str(refusal(text)) and refusal(text).line is not None


LONG = "x.new_ones(100000000)"


@pytest.mark.parametrize("types", [': "f32[2, 3]"', ""], ids=["typed", "deduced"])
@pytest.mark.parametrize(
    "call",
    [
        "9 ** 999999999",
        "[0] * 999999999999",
        "1 << 99999999999",
        "x.shape * 999999999",
        "round(1, -999999999)",
        "('%9999999' + '9999d') % 1",
        f"{LONG}.unbind()",
        f"tuple({LONG})",
        f"{LONG}.split(1)",
        f"{LONG}.chunk(100000000)",
        f"{LONG}.diff(99999999)",
        "x.tensor_split(999999999)",
        "x.polygamma(999999999)",
        "torch.special.hermite_polynomial_h(x, 999999999)",
        "torch.conv_transpose1d(x[None], x[:, None], None, 999999999)",
    ],
)
def test_one_call_cannot_exhaust_the_reader(call, types):
    error = refusal(f"def forward(self, x{types}):\n    y = {call}\n    return y")
    assert error.line == 2 and (not types or re.search("limit|too large|needs tensors", str(error)))


@pytest.mark.parametrize(
    "start, step",
    [
        ("9", "y * y"),
        ("x.shape", "y + y"),
        ("x[0, :1]", "torch.tensordot(y, y, 0)"),
        ("x.size(0) - x.size(1)", "y * y"),
        ("x.size(0) + x.size(1)", "y * y + 1"),
        ("x.size(0)", "y // x.size(1) + y % 7"),
        ("x.sum().item()", "y * y + y"),
    ],
)
def test_a_value_cannot_double_without_end(start, step):
    text = code(f"y = {start}", *[f"y = {step}"] * 60, "x = y").replace("2, 3", "s0, s1")
    assert "limit" in str(refusal(text))


def test_unrolling_is_limited_by_the_length_of_the_dump(monkeypatch):
    monkeypatch.setattr(limits, "UNROLLED_NODES_FOR_EACH", 2)
    assert "limit for a dump of this length" in str(refusal(nested_calls(14)))
    assert "1,000 layers" in str(refusal(code("x = self.net(x)"), shapes={"net": "GRU(3, 3, 999999999)"}))


def test_one_cause_is_given_once():
    graph = read_text(code(*["x = torch.linalg.ldl_factor_ex(x[:, :2])[0]"] * 3))
    error = unsupported_ops_error(graph.module.graph)
    assert len(error.ops) == 3 and str(error).count("ldl_factor_ex") == 1 and "at 2 more places" in str(error)


def test_a_fault_of_the_reader_is_an_error_that_says_so(monkeypatch):
    monkeypatch.setattr(targets, "function", None)
    with pytest.raises(fxkiln.ReadError, match="a fault in fxkiln"):
        read_text(code("x = x + 1"))


def test_files(tmp_path):
    with pytest.raises(fxkiln.ReadError, match=r"absent\.txt: cannot read the file"):
        read(tmp_path / "absent.txt")
    with pytest.raises(fxkiln.ReadError, match="directory"):
        read(tmp_path)
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(fxkiln.ReadError, match="limit"):
        read(tmp_path / "huge.txt")


def test_selection(monkeypatch):
    own = "class Net(nn.Module):\n    def forward(self, x):\n        return self.fc(x)\n"
    first, second = (f"===== Forward graph {n} =====\n{code(f'x = x + {n}')}\n" for n in (1, 2))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((own + first + second).encode())))
    assert [(info.line, info.title) for info in list_graphs("-")] == [
        (5, "Forward graph 1"),
        (9, "Forward graph 2"),
    ]
    assert read("-", select=1).evaluate([torch.zeros(2, 3)]).outputs[0][0, 0] == 2
    assert "2 graphs; choose one with --select" in str(refusal(first + second))
    assert "there is no graph 2" in str(refusal(first + second, select=2))
    assert read_text(first + first).evaluate([torch.zeros(2, 3)]).outputs[0][0, 0] == 1


def test_text_in_place_of_a_size():
    call = "call_function[target=torch.ops.aten.native_layer_norm.default]"
    listing = f"""graph():
    %x : [num_users=1] = placeholder[target=x]
    %y : [num_users=1] = {call}(args = (%x, [''], None, None, 0.1), kwargs = {{}})
    return (y,)"""
    assert "x has a size that is no number" in str(refusal(listing))
