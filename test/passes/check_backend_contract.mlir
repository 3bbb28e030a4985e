// RUN: not fxkiln-opt %s --check-backend-contract 2>&1 | FileCheck %s

!row = !torch.vtensor<[4],f32>

// CHECK:      cannot lower aten.digamma
// CHECK-NEXT:   at model.py:7
// CHECK-NEXT: cannot lower aten.relu: a dynamic size has no symbolic expression
// CHECK-NEXT:   at model.py:9
func.func @lists_every_operation(%x: !row, %y: !torch.vtensor<[?],f32>) -> (!row, !torch.vtensor<[?],f32>) {
  %a = torch.operator "torch.aten.digamma"(%x) : (!row) -> !row loc("model.py":7:0)
  %b = torch.aten.relu %a : !row -> !row loc("model.py":8:0)
  %c = torch.aten.relu %y : !torch.vtensor<[?],f32> -> !torch.vtensor<[?],f32> loc("model.py":9:0)
  return %b, %c : !row, !torch.vtensor<[?],f32>
}
