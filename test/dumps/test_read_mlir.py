"""Torch-dialect MLIR, from torch-mlir's importer and in the spellings of its TorchScript days."""

# ruff: noqa: E501

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_mlir import fx

import fxkiln
from fxkiln._sources.dumps import read_text


def test_resources_and_symbolic_shapes(assert_close):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2)).eval()
    shapes = ({0: torch.export.Dim("batch", max=40)},)
    module = fx.export_and_import(
        model, torch.randn(4, 2, 4, 4), dynamic_shapes=shapes, import_symbolic_shape_expressions=True
    )
    graph, x = read_text(str(module)), torch.randn(7, 2, 4, 4)
    assert_close(graph.evaluate([x]).outputs, model(x))
    assert [symbol.maximum for symbol in graph.signature.symbols] == [40]
    without_values = read_text(str(module).partition("{-#")[0])
    assert without_values.signature.weights == graph.signature.weights and not without_values.weights


def test_literals_and_bare_dynamic_sizes(assert_close):
    text = """
    !row = !torch.vtensor<[2],f32>
    !any = !torch.vtensor<[?,2],f32>
    func.func @main(%x: !any, %y: !any) -> (!any, !torch.vtensor<[2],bf16>, !torch.vtensor<[3],i1>) {
      // CHECK: func.func @main(%x: !any) {
      %one = torch.constant.int 1
      %0 = torch.vtensor.literal(dense<"0x0000803F00000040"> : tensor<2xf32>) : !row
      %1 = torch.vtensor.literal(dense_resource<__elided__> : tensor<2xf32>) : !row
      %2 = torch.vtensor.literal(dense<[1.5, 0xFF80]> : tensor<2xbf16>) : !torch.vtensor<[2],bf16>
      %3 = torch.vtensor.literal(dense<[true, false, true]> : tensor<3xi1>) : !torch.vtensor<[3],i1>
      %4 = torch.aten.add.Tensor %x, %y, %one : !any, !any, !torch.int -> !any loc("model.py":1:1)
      %5 = torch.aten.addcmul %4, %0, %1, %one : !any, !row, !row, !torch.int -> !any
      return %5, %2, %3 : !any, !torch.vtensor<[2],bf16>, !torch.vtensor<[3],i1>
    }"""
    x, y, w = torch.randn(5, 2), torch.randn(5, 2), torch.randn(2)
    graph = read_text(text, weights={"literal_1": w})
    constants = torch.tensor([1.5, -torch.inf]).bfloat16(), torch.tensor([True, False, True])
    assert_close(graph.evaluate([x, y]).outputs, (x + y + torch.tensor([1.0, 2.0]) * w, *constants))
    assert [entry.name for entry in graph.signature.inputs] == ["x", "y"]


OBJECT_GRAPH = """builtin.module {
  builtin.func private @Inner.forward(%self: !torch.nn.Module<"Inner">, %x: !torch.tensor) -> !torch.tensor {
    %w = torch.prim.GetAttr %self["weight"] : !torch.nn.Module<"Inner"> -> !torch.tensor
    %0 = torch.operator "aten.mul.Tensor"(%x, %w) : (!torch.tensor, !torch.tensor) -> !torch.tensor
    %1 = torch.aten.gelu %0 : !torch.tensor -> !torch.tensor
    return %1 : !torch.tensor
  }
  func private @flatten(%x: !torch.tensor) -> !torch.tensor {
    %zero = torch.constant.int 0
    %rest = torch.constant.int -1
    %sizes = torch.aten.size %x : !torch.tensor -> !torch.list<!torch.int>
    %rows = torch.aten.__getitem__.t %sizes, %zero : !torch.list<!torch.int>, !torch.int -> !torch.int
    %shape = torch.prim.ListConstruct %rows, %rest : (!torch.int, !torch.int) -> !torch.list<!torch.int>
    %0 = torch.aten.view %x, %shape : !torch.tensor, !torch.list<!torch.int> -> !torch.tensor
    return %0 : !torch.tensor
  }
  func private @Outer.forward(%arg0: !torch.nn.Module<"Outer">,
      %arg1: !torch.tensor {torch.type_bound = !torch.vtensor<[?,3,2],f32>}) -> !torch.tensor {
    %two = torch.constant.int 2
    %true = torch.constant.bool true
    %inner = torch.prim.GetAttr %arg0["inner"] : !torch.nn.Module<"Outer"> -> !torch.nn.Module<"Inner">
    %0 = torch.prim.Loop %two, %true, init(%arg1) {
    ^bb0(%i: !torch.int, %h: !torch.tensor):
      %next = torch.prim.CallMethod %inner["forward"] (%h) : !torch.nn.Module<"Inner">, (!torch.tensor) -> !torch.tensor
      torch.prim.Loop.condition %true, iter(%next : !torch.tensor)
    } : (!torch.int, !torch.bool, !torch.tensor) -> !torch.tensor
    %rank = torch.aten.dim %0 : !torch.tensor -> !torch.int
    %deep = torch.aten.gt.int %rank, %two : !torch.int, !torch.int -> !torch.bool
    %1 = torch.prim.If %deep -> (!torch.tensor) {
      %f = constant @flatten : (!torch.tensor) -> !torch.tensor
      %flat = call_indirect %f(%0) : (!torch.tensor) -> !torch.tensor
      torch.prim.If.yield %flat : !torch.tensor
    } else {
      torch.prim.If.yield %0 : !torch.tensor
    }
    return %1 : !torch.tensor
  }
  torch.class_type @Inner {
    torch.attr private "weight" : !torch.tensor
    torch.method private "forward", @Inner.forward
  }
  torch.class_type @Outer {
    torch.attr private "inner" : !torch.nn.Module<"Inner">
    torch.attr private "_code" : !torch.str
    torch.method "forward", @Outer.forward
  }
  %w = torch.tensor.literal(opaque<"elided_large_const", "0xDEADBEEF"> : tensor<2xf32>) : !torch.tensor<[2],f32>
  %code = torch.constant.str "\\0Adef forward(self, x):\\0A    neg = torch.ops.aten.neg(x)\\0A    return neg"
  %inner = torch.nn_module {
    torch.slot "weight", %w : !torch.tensor<[2],f32>
  } : !torch.nn.Module<"Inner">
  %outer = torch.nn_module {
    torch.slot "inner", %inner : !torch.nn.Module<"Inner">
    torch.slot "_code", %code : !torch.str
  } : !torch.nn.Module<"Outer">
}"""


def test_object_graph(assert_close):
    x, w = torch.randn(5, 3, 2), torch.randn(2)
    graph = read_text(OBJECT_GRAPH, weights={"inner.weight": w})
    assert_close(graph.evaluate([x]).outputs, F.gelu(F.gelu(x * w) * w).flatten(1))


def test_globals_and_mutation(assert_close):
    text = """module @module {
      util.global private @__auto.scale = #stream.parameter.named<"model"::"scale"> : tensor<2xf32>
      func.func @main(%arg0: !torch.tensor<[2],f32>) {
        %g = util.global.load @__auto.scale : tensor<2xf32>
        %w = torch_c.from_builtin_tensor %g : tensor<2xf32> -> !torch.vtensor<[2],f32>
        %0 = torch.copy.to_vtensor %arg0 : !torch.vtensor<[2],f32>
        %1 = torch.aten.mul.Tensor %0, %w : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32> -> !torch.vtensor<[2],f32>
        torch.overwrite.tensor.contents %1 overwrites %arg0 : !torch.vtensor<[2],f32>, !torch.tensor<[2],f32>
        return
      }
    }"""
    x, w = torch.randn(2), torch.randn(2)
    assert_close(read_text(text, weights={"scale": w}).evaluate([x]).inputs, [x * w])


def test_spellings_that_only_torch_mlir_has(assert_close):
    text = """func.func @forward(%x: !torch.vtensor<[1,2,4,4],f32>, %w: !torch.vtensor<[3,2,1,1],f32>)
      -> !torch.vtensor attributes {torch.assume_strict_symbolic_shapes}
    {
      %none = torch.constant.none
      %false = torch.constant.bool false
      %mode = torch.constant.str "nearest"
      %zero = torch.constant.int 0
      %one = torch.constant.int 1
      %three = torch.constant.int 3
      %end = torch.constant.int 20
      %steps = torch.aten.__range_length %one, %end, %three : !torch.int, !torch.int, !torch.int -> !torch.int
      %second = torch.aten.__derive_index %one, %three, %three : !torch.int, !torch.int, !torch.int -> !torch.int
      %size = torch.prim.ListConstruct %steps, %second : (!torch.int, !torch.int) -> !torch.list<int>
      %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !torch.list<int>
      %zeros = torch.prim.ListConstruct %zero, %zero : (!torch.int, !torch.int) -> !torch.list<int>
      %empty = torch.prim.ListConstruct : () -> !torch.list<int>
      %0 = torch.aten.convolution %x, %w, %none, %ones, %zeros, %ones, %false, %empty, %one : !torch.vtensor<[1,2,4,4],f32>, !torch.vtensor<[3,2,1,1],f32>, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !torch.vtensor
      %1 = torch.aten.__interpolate.size_list_scale_list %0, %size, %none, %mode, %false, %none, %false : !torch.vtensor, !torch.list<int>, !torch.none, !torch.str, !torch.bool, !torch.none, !torch.bool -> !torch.vtensor
      return %1 : !torch.vtensor
    }"""
    x, w = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 1, 1)
    graph, want = read_text(text), F.interpolate(F.conv2d(x, w), (7, 6))
    assert_close((graph.evaluate([x, w]).outputs, graph.reference([x, w]).outputs), (want, want))


def test_a_syntax_error_has_its_line():
    with pytest.raises(fxkiln.ReadError, match="cannot parse the MLIR") as caught:
        read_text(
            "title\n\n" + OBJECT_GRAPH.replace("%zero = torch.constant.int 0", "%zero = torch.constant.int ?")
        )
    assert caught.value.line == 11


def test_a_cut_module_of_several_functions_is_truncated():
    with pytest.raises(fxkiln.ReadError, match="truncated"):
        read_text(OBJECT_GRAPH.partition("torch.class_type")[0])


def test_a_crash_of_the_parser_is_an_error(tmp_path, monkeypatch):
    crasher = tmp_path / "python"
    crasher.write_text("#!/bin/sh\nkill -SEGV $$\n")
    crasher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crasher))
    with pytest.raises(fxkiln.ReadError, match="1: MLIR's parser crashed"):
        read_text(OBJECT_GRAPH)
