"""Each form of FX Python code, from today's printers and in the spellings of older ones."""

# ruff: noqa: E501

import io
import operator

import pytest
import torch
import torch.nn.functional as F
from dump_damage import DAMAGES
from dump_printers import aten, dynamo
from torch import nn
from torch_mlir import fx

import fxkiln
from fxkiln._base.signature import TensorType
from fxkiln._sources.dumps import read_text


def run(text, *inputs, **options):
    return read_text(text, **options).evaluate(inputs).outputs


def readable(module, **options):
    return module.print_readable(print_output=False, **options)


def test_operators_and_literals(assert_close):
    graph = torch.fx.Graph()
    x, n = graph.placeholder("x"), graph.placeholder("n")
    call = graph.call_function
    powers = call(operator.pow, (-2, n))
    window = call(operator.getitem, (x, (Ellipsis, slice(None, 2**63 - 1, 2), None)))
    mask = call(
        operator.invert, (call(operator.and_, (call(operator.gt, (n, 1)), call(operator.ne, (n, 3)))),)
    )
    graph.output({"a": powers, "b": [window, None], "c": (mask, call(operator.mod, (n, 2)), x)})
    module = torch.fx.GraphModule(nn.Module(), graph)
    args = (torch.randn(2, 5), torch.arange(5))
    read = read_text(module.code, shapes={"x": "2x5xf32", "n": "5xi64"})
    assert_close(read.evaluate(args).outputs, torch.fx.Interpreter(module).run(*args))
    assert_close(read.reference(args).outputs[0], (-2) ** args[1])
    assert read.signature.output_tree.keys == ("a", "b", "c")


def test_in_place_operators_mutate_the_input(assert_close):
    def update(x, y):
        x += y
        x[0] = 7.0
        return x * 2

    x, y = torch.randn(3), torch.randn(3)
    graph = read_text(readable(dynamo(update, (x.clone(), y))[0]))
    result, eager = graph.evaluate([x, y]), x.clone()
    assert_close(result.outputs, update(eager, y))
    assert_close(result.inputs[0], eager)
    assert [entry.mutated for entry in graph.signature.inputs] == [True, False]


@pytest.mark.parametrize("height, width", [(3, 5), (8, 2)])
def test_symbolic_sizes_from_dynamo(height, width, assert_close):
    def fold(x, height, width):
        return x.view(height, width, 4).transpose(0, 1).reshape(height * width, 4) + x

    module, _ = dynamo(fold, (torch.randn(42, 4), 6, 7), dynamic=True)
    graph, x = read_text(readable(module, include_stride=True)), torch.randn(height * width, 4)
    known = {"L_x_": x, "L_height_": height, "L_width_": width}
    arguments = [known.get(entry.name, height * width) for entry in graph.signature.inputs]
    assert_close(graph.evaluate(arguments).outputs, fold(x, height, width))


def test_annotations_imply_autocast(assert_close):
    text = """
    def forward(self, x: "f16[2, 8][8, 1]cuda:0", w: "f32[8, 8][8, 1]cuda:0", g: "f32[8][1]cuda:0"):
        norm: "f32[2, 8][8, 1]cuda:0" = torch.nn.functional.layer_norm(x, (8,), g, None, 1e-05);  x = g = None
        linear: "f16[2, 8][8, 1]cuda:0" = torch._C._nn.linear(norm, w, None);  norm = w = None
        return (linear,)
    """
    x, w, g = torch.randn(2, 8).half(), torch.randn(8, 8), torch.randn(8)
    assert_close(run(text, x, w, g), F.linear(F.layer_norm(x.float(), (8,), g), w).half())


@pytest.mark.parametrize(
    "prologue",
    [
        "a: f32[2], b: f32[], = fx_pytree.tree_flatten_spec([primals, tangents], self._in_spec)",
        'a: "f32[2]"; b: "f32[]"; \n\na, b, = fx_pytree.tree_flatten_spec(([primals], {\'k\':tangents}), self._in_spec)',
        'a: "f32[2]"; b: "f32[]"; \n(\n  a,\n  b,\n) = pytree.tree_leaves((primals, tangents))',
        'args_iter = iter(primals)\na: "f32[2]" = next(args_iter)\nb: "f32[]" = next(args_iter)\nprimals.clear()',
    ],
)
def test_the_real_inputs_are_the_unpacked_ones(prologue, assert_close):
    text = f"""class joint_helper(torch.nn.Module):
    def forward(self, primals, tangents):
        {prologue}
        mul: f32[2] = torch.ops.aten.mul(a, b);  a = b = None
        return pytree.tree_unflatten([mul, None], self._out_spec)"""
    assert_close(run(text, torch.tensor([1.0, 2.0]), torch.tensor(3.0)), [torch.tensor([3.0, 6.0]), None])


def test_noise_is_skipped_and_prints_are_noted(assert_close):
    text = '''def forward(self, x: "f32[2]"):
    _guards_fn = self._guards_fn(x);  _guards_fn = None
    # File: m.py:3 in f, code: return ("unbalanced [ def forward(self, y):
    _rf = torch._C._profiler._RecordFunctionFast('## 0 ##'); _rf.__enter__()
    neg: "f32[2]" = torch.ops.aten.neg.default(x);  x = None
    """
    val: FakeTensor(..., size=(2,)
    """
    _rf.__exit__(None, None, None)
    print("max: " + str(torch.max(neg)))
    return (neg,)'''
    graph = read_text(text, name="dump.txt")
    assert_close(graph.evaluate([torch.ones(2)]).outputs, -torch.ones(2))
    assert graph.notes == ("skipped print and other debugging statements (lines 10)",)
    (origin,) = [node.meta["fxkiln"] for node in graph.module.graph.nodes if node.op == "call_function"]
    assert (origin.node, origin.file, origin.line, origin.model[:6]) == ("neg", "dump.txt", 5, "m.py:3")


class Nested(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            y = x * 4
        with torch.autocast("cpu", dtype=torch.bfloat16):
            z = x @ x
        inner = lambda v: torch.cond(v.max() > 1, torch.sin, torch.cos, (v,))  # noqa: E731
        return torch.cond(x.sum() > 0, inner, torch.exp, (y,)), z


@pytest.fixture(scope="module")
def nested_text():
    return str(torch.export.export(Nested(), (torch.randn(3, 3),)))


@pytest.mark.parametrize("damage", ["none", "no_indentation", "black", "black_narrow"])
def test_nested_graphs(nested_text, damage, assert_close):
    graph = read_text(DAMAGES[damage](nested_text))
    for fill in (-1.0, 0.1, 1.0):
        x = torch.full((3, 3), fill)
        assert_close(graph.evaluate([x]).outputs, Nested()(x))


def test_nested_graphs_named_by_type_are_matched_by_order(assert_close):
    text = """class GraphModule(torch.nn.Module):
def forward(self, x: f32[s0, 3]):
size: Sym(s0) = torch.ops.aten.sym_size.int(x, 0)
gt: Sym(s0 > 2) = size > 2;  size = None
true_graph_0 = self.true_graph_0
false_graph_0 = self.false_graph_0
cond: f32[s0, 3] = torch.ops.cond(gt, true_graph_0, false_graph_0, [x])
return (cond,)
class <lambda>(torch.nn.Module):
def forward(self, a: f32[s0, 3]):
return torch.ops.aten.exp.default(a)
class <lambda>(torch.nn.Module):
def forward(self, a: f32[s0, 3]):
return torch.ops.aten.neg.default(a)"""
    graph = read_text(text)
    for rows, function in ((2, torch.neg), (5, torch.exp)):
        x = torch.randn(rows, 3)
        assert_close(graph.evaluate([x]).outputs, function(x))


def test_a_missing_body_is_named():
    module = torch.export.export(Nested(), (torch.randn(3, 3),)).graph_module
    with pytest.raises(fxkiln.ReadError, match=r"does not hold the body of submod_\d.*print_readable"):
        read_text(module.code)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, y):
        before = self.total * 1
        self.total.add_(x.sum(0))
        y.mul_(2)
        return self.linear(x) + self.total, before


def with_one_line_signature(program):
    """As PyTorch 2.2 to 2.7 print it."""
    code = str(program).partition("Graph signature:")[0]
    return (
        f"{code}Graph signature: {program.graph_signature!r}\nRange constraints: {program.range_constraints}"
    )


@pytest.mark.parametrize("show", [str, with_one_line_signature])
def test_exported_weights_mutations_and_ranges(show, assert_close):
    model, shapes = Stateful(), {"x": {0: torch.export.Dim("rows", min=3, max=9)}, "y": None}
    program = torch.export.export(model, (torch.randn(4, 3), torch.randn(2)), dynamic_shapes=shapes)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    graph = read_text(show(program.run_decompositions({})), weights=weights)
    x, y = torch.randn(7, 3), torch.randn(2)
    result = graph.evaluate([x, y])
    assert_close(result.outputs, model(x, y))
    assert_close((result.weights["total"], result.inputs[1]), (model.total, y))
    assert [(symbol.minimum, symbol.maximum) for symbol in graph.signature.symbols] == [(3, 9)]


def test_exported_signature_of_2_1(assert_close):
    text = """ExportedProgram:
    class GraphModule(torch.nn.Module):
        def forward(self, arg0_1: f32[2], arg1_1: f32[2], arg2_1: f32[s0, 2]):
            add: f32[2] = torch.ops.aten.add.Tensor(arg1_1, 1);  arg1_1 = None
            mul: f32[s0, 2] = torch.ops.aten.mul.Tensor(arg2_1, arg0_1);  arg2_1 = arg0_1 = None
            return (add, mul)

Graph Signature: ExportGraphSignature(parameters=['scale'], buffers=['count'], user_inputs=['arg2_1'], \
inputs_to_parameters={'arg0_1': 'scale'}, inputs_to_buffers={'arg1_1': 'count'}, buffers_to_mutate={'add': 'count'})
Symbol to range: {s0: RangeConstraint(min_val=2, max_val=9223372036854775806)}"""
    graph = read_text(text, weights={"scale": torch.tensor([2.0, 3.0]), "count": torch.zeros(2)})
    result = graph.evaluate([torch.ones(1, 2)])
    assert_close((result.outputs, result.weights["count"]), (torch.tensor([[2.0, 3.0]]), torch.ones(2)))


def small_network():
    block = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding="same", padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU6()
    )
    tail = (
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d((1, 1)),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(4, 2, bias=False),
    )
    return nn.Sequential(block, *tail, nn.LayerNorm(2), nn.GELU(), nn.Softmax(dim=1)).eval()


def test_print_of_a_module_gives_its_layers(assert_close):
    model, x = small_network(), torch.randn(2, 3, 8, 8)
    text = str(torch.fx.symbolic_trace(model))
    graph = read_text(text, weights=model.state_dict(), shapes={"input": "2x3x8x8"})
    assert_close(graph.evaluate([x]).outputs, model(x))
    assert any("eval mode" in assumption for assumption in graph.assumptions)
    assert read_text(text).signature.inputs[0].type.shape[1] == 3


def test_what_alike_layers_leave_unsaid_is_said_once():
    text = str(torch.fx.symbolic_trace(nn.Sequential(*[nn.AvgPool1d(2) for _ in range(6)])))
    (assumption,) = read_text(text, shapes={"input": "1x1x64xf32"}).assumptions
    assert assumption.startswith("0, 1, 2, 3 and 2 more have ceil_mode=False, count_include_pad=True")


def test_an_undefined_submodule_can_be_described(assert_close):
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(4, 3)
    code = torch.fx.symbolic_trace(model).code
    with pytest.raises(fxkiln.ReadError, match=r"does not define: 0.*--shape '0=Linear"):
        read_text(code)
    assert_close(
        run(code, x, weights=model.state_dict(), shapes={"0": "Linear(3, 2)", "input": (4, 3)}), model(x)
    )


def test_symbolic_repro(assert_close):
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.repro.after_aot import save_graph_repro

    def function(x):
        return (x.reshape(x.shape[0] * 2, -1) * x.shape[0],)

    stream = io.StringIO()

    def backend(module, inputs):
        save_graph_repro(stream, module, inputs, "inductor", stable_output=True)
        return module

    torch._dynamo.reset()
    example = torch.randn(5, 4)
    torch._dynamo.mark_dynamic(example, 0)
    torch.compile(function, backend=aot_autograd(fw_compiler=backend))(example)
    x = torch.randn(7, 4)
    assert_close(run(stream.getvalue(), 7, x), function(x))


OLD_REPRO = """import torch
torch._dynamo.config.load_config(b'cos\\nsystem\\n')
torch._inductor.config.pass_ = <function f at 0x7f>
{before}
from torch.nn import *
class Repro(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('_tensor_constant0', tensor(2).cuda())
        self.register_buffer('_tensor_constant1', torch.randn([3, 2], dtype=torch.float32).cuda())

    def forward(self, {parameters}):
        _tensor_constant0 = self._tensor_constant0
        _tensor_constant1 = self._tensor_constant1
        mm = torch.ops.aten.mm.default(x, _tensor_constant1);  x = _tensor_constant1 = None
        mul = torch.ops.aten.mul.Tensor(mm, _tensor_constant0);  mm = _tensor_constant0 = None
        return [mul]

{after}
mod = Repro()
"""
LISTED = "args = [((4, 3), (1, 4), torch.float32, 'cuda'{})]\nargs = [rand_strided(*spec) for spec in args]"
UNBOUND = """def load_args(reader):
    reader.symint(4)  # n
    # state was unsupported type for dumping: <class 'State'>
    buf0 = reader.storage(None, 12*s0, device=device(type='cuda', index=0))
    reader.tensor(buf0, (s0, 3), is_leaf=True)  # x
load_args._version = 0"""


@pytest.mark.parametrize(
    "before, after, parameters",
    [("", LISTED.format(""), "x"), (LISTED.format(", True"), "", "x"), ("", UNBOUND, "n, state, x")],
)
def test_old_repros(before, after, parameters, assert_close):
    text = OLD_REPRO.format(before=before, after=after, parameters=parameters)
    x, w = torch.randn(4, 3), torch.randn(3, 2)
    graph = read_text(text, weights={"_tensor_constant1": w})
    assert_close(graph.evaluate([4, x] if "n" in parameters else [x]).outputs, x @ w * 2)
    assert "_tensor_constant1" not in read_text(text).weights
    if "n" in parameters:
        assert graph.signature.inputs[0].value == "s0"


def test_cuda_attention_and_its_backward(assert_close):
    text = """def forward(self, q: "f32[1, 2, 5, 8]", k: "f32[1, 2, 5, 8]", v: "f32[1, 2, 5, 8]", g: "f32[1, 2, 5, 8]"):
    a = torch.ops.aten._scaled_dot_product_efficient_attention.default(q, k, v, None, True, 0.0, True)
    out: "f32[1, 2, 5, 8]" = a[0]
    lse: "f32[1, 2, 32]" = a[1]
    seed: "i64[]" = a[2]
    offset: "i64[]" = a[3];  a = None
    b = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default(g, q, k, v, None, out, lse, seed, \
offset, 0.0, [True, True, True, False], True)
    return (out, b[0], b[1], b[2])"""
    *qkv, g = (torch.randn(1, 2, 5, 8, requires_grad=index < 3) for index in range(4))
    out = F.scaled_dot_product_attention(*qkv, is_causal=True)
    assert_close(run(text, *(t.detach() for t in qkv), g), (out.detach(), *torch.autograd.grad(out, qkv, g)))


def test_inductor_random_prims_are_uniform():
    text = """def forward(self):
    seeds: "i64[1]" = torch.ops.prims.inductor_seeds.default(1, device(type='cuda', index=0))
    seed: "i64[]" = torch.ops.prims.inductor_lookup_seed.default(seeds, 0);  seeds = None
    noise: "f32[4000]" = torch.ops.prims.inductor_random.default([4000], seed, 'rand');  seed = None
    return (noise,)"""
    (noise,) = run(text)
    assert 0 <= noise.min() < 0.01 and 0.99 < noise.max() < 1 and abs(noise.mean() - 0.5) < 0.03


def test_executorch_edge_operations(assert_close):
    text = """def forward(self, x: "f32[2]"):
    add: "f32[2]" = executorch_exir_dialects_edge__ops_aten_add_Tensor(x, x);  x = None
    softmax: "f32[2]" = executorch_exir_dialects_edge__ops_aten__softmax_default(add, 0, False);  add = None
    return (softmax,)"""
    x = torch.randn(2)
    assert_close(run(text, x), (2 * x).softmax(0))


def test_decomposed_quantisation(assert_close):
    import torch.ao.quantization.fx._decomposed

    ops = torch.ops.quantized_decomposed

    def round_trip(x, scales, zero_points):
        whole = ops.quantize_per_tensor(x, 0.01, 3, -128, 127, torch.int8)
        columns = ops.quantize_per_channel(x, scales, zero_points, 1, 0, 255, torch.uint8)
        return (
            ops.dequantize_per_tensor(whole, 0.01, 3, -128, 127, torch.int8),
            ops.dequantize_per_channel(columns, scales, zero_points, 1, 0, 255, torch.uint8),
            whole,
            columns,
        )

    args = (torch.randn(5, 3), torch.tensor([0.01, 0.02, 0.03]), torch.tensor([100, 128, 0]))
    text = readable(aten(round_trip, args))
    assert "quantized_decomposed.quantize_per_channel" in text
    assert_close(run(text, *args), round_trip(*args))
    mlir = fx.export_and_import(torch.export.export(aten(round_trip, args), args))
    assert_close(run(str(mlir), *args), round_trip(*args))


def test_profiler_marks_are_dropped(assert_close):
    def marked(x):
        with torch.profiler.record_function("step"):
            return x + 1

    x = torch.randn(2)
    text = readable(aten(marked, (x,)))
    assert "_record_function_enter" in text
    assert_close(run(text, x), x + 1)


def test_as_strided_counts_from_the_storage_of_a_repro_input(assert_close):
    text = """class Repro(torch.nn.Module):
    def forward(self, x):
        return (torch.ops.aten.as_strided.default(x, [2], [2], 4),)
def load_args(reader):
    reader.tensor(buf0, (5,), storage_offset=3, is_leaf=True)"""
    x = torch.arange(8.0)[3:]
    assert_close(run(text, x), x.as_strided([2], [2], 4))


def test_a_size_list_input_takes_the_annotated_sizes(assert_close):
    text = 'def forward(self, x: "f32[6]", sizes):\n  y: "f32[2, 3]" = torch.ops.aten.view.default(x, sizes)\n  return y'
    graph, x = read_text(text), torch.randn(6)
    assert_close(graph.evaluate([x]).outputs, x.view(2, 3))
    assert graph.notes == ("pass None for sizes: the annotations give those sizes",)


def test_sizes_that_no_argument_determines_become_symbols():
    text = 'def forward(self, x: "f32[s0*s1, CeilToInt(OpaqueUnaryFn_sqrt(s2))]"):\n  return (x,)'
    declared = read_text(text).signature.inputs[0].type
    assert all(size.isidentifier() for size in declared.shape)


def test_shapes_fix_symbols():
    text = readable(aten(lambda x: x * 2, (torch.randn(7, 3),))).replace("[7,", "[s0,")
    for shapes in ({"s0": "5"}, {"x_1": "5x3"}):
        assert read_text(text, shapes=shapes).signature.outputs[0].type == TensorType("f32", (5, 3))


def test_parentheses_that_a_formatter_adds(assert_close):
    text = """def forward(self, x: "f32[2]", w: "f32[2]"):
        y: (
            "f32[2]"
        ) = (x + w)
        x = (
            w
        ) = (None)
        (z,) = (y * 2,)
        return (z)"""
    assert_close(run(text, torch.ones(2), torch.ones(2)), torch.full((2,), 4.0))


def causal_mask(padding):
    def is_visible(batch, query, key):
        return (key <= query) & torch.ops.aten.index(padding, [batch, key])

    for axes in ((None, None, 0), (None, 0, None), (0, None, None)):
        is_visible = torch.vmap(is_visible, axes)
    return is_visible(torch.arange(2), torch.arange(3), torch.arange(5))


def test_vmap(assert_close):
    padding = torch.rand(2, 5) > 0.3
    text = readable(dynamo(causal_mask, (padding,))[0])
    graph = read_text(text)
    assert_close(
        [graph.evaluate([padding]).outputs, graph.reference([padding]).outputs], [causal_mask(padding)] * 2
    )
    with pytest.raises(fxkiln.ReadError, match="matmul failed"):
        read_text(text.replace(" & ", " @ "))
    assert torch._C._functorch.get_dynamic_layer_stack_depth() == 0


def test_a_pipeline_marker_is_dropped(assert_close):
    text = """def forward(self, x: "f32[2]"):
        marker = torch.ops.pippy._pipe_split.default();  marker = None
        return x + 1"""
    assert_close(run(text, torch.ones(2)), torch.full((2,), 2.0))


@pytest.mark.parametrize(
    "layer, argument",
    [
        (nn.EmbeddingBag(30, 4, mode="sum"), torch.tensor([[3, 29, 3], [0, 1, 7]])),
        (nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), torch.ones(2, 5, 3).cumsum(1)),
        (nn.GRUCell(3, 4), torch.ones(2, 3)),
        (nn.LPPool1d(2, 2), torch.ones(1, 2, 6).cumsum(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_layers_are_rebuilt_from_their_reprs(layer, argument, assert_close):
    model = nn.Sequential(layer)
    text = str(torch.fx.symbolic_trace(model)).replace("'sum'", "sum")
    shapes = {
        "input": "x".join([*map(str, argument.shape), "f32" if argument.is_floating_point() else "i64"])
    }
    assert_close(run(text, argument, weights=model.state_dict(), shapes=shapes), model(argument))


@pytest.mark.parametrize("function", ["torch.tensor", "torch.as_tensor", "torch._refs.tensor"])
def test_a_tensor_of_computed_values(function, assert_close):
    text = f"""def forward(self, x: "f32[s0]"):
        y = {function}([[x[1], x.size(0)], [0.5, x[0]]], device = device(type='cuda', index=0))
        return y.type('torch.cuda.DoubleTensor')"""
    assert_close(run(text, torch.tensor([7.0, 8.0, 9.0])), torch.tensor([[8, 3], [0.5, 7]]).double())


def test_a_list_with_a_none_for_each_layer(tmp_path):
    dump = tmp_path / "dump.txt"
    dump.write_text(
        'def forward(self, x: "f32[2]", layers):\n    mul = [None] * layers\n    y = x + 1\n    return (y,)'
    )
    assert fxkiln.read(dump, shapes={"layers": 6}).signature.outputs[0].type.shape == (2,)
    with pytest.raises(fxkiln.ReadError, match="too large"):
        dump.write_text(dump.read_text().replace("(y,)", "(y, mul)"))
        fxkiln.read(dump, shapes={"layers": 10**9})
