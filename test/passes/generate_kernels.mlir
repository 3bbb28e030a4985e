// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain | FileCheck %s
// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain --skip fuse-nodes --skip fuse-attention | FileCheck %s --check-prefix=APART
// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 | FileCheck %s --check-prefix=IR

!mat = !torch.vtensor<[32,32],f32>
!row = !torch.vtensor<[32],f32>

// CHECK: @attention: fused: attention
// CHECK: @keeps_shared_scores: declined: the scores or probabilities have another user
// CHECK: @keeps_softmax_over_queries: declined: the softmax is not over the keys
// CHECK: @keeps_squared_probabilities: declined: the probabilities are changed by more than a factor
// CHECK: @keeps_a_wide_head: declined: a head's size is dynamic or above 512

// The weight is packed once, through its transpose, and the bias and ReLU are the product's epilogue.
// CHECK:      @linear: at load: elementwise
// CHECK-NEXT: @linear: kernel: matmul: aten.add.Tensor, aten.mm, aten.relu, aten.t
// APART:      @linear: kernel: matmul
// APART-NEXT: @linear: kernel: elementwise
// IR:         fxkiln.streamed = ["w"]
// IR:         math.fma {{.+}} : vector<8xf32>
// IR-LABEL:   util.func public @linear(
// IR:         stream.cmd.dispatch @{{.+}}::@matmul
// IR-NOT:     stream.cmd.dispatch
// IR:         util.return
func.func @linear(%x: !mat, %bias: !row, %w: !mat {fxkiln.weight = "w"}) -> !mat {
  %one = torch.constant.int 1
  %t = torch.aten.t %w : !mat -> !mat
  %p = torch.aten.addmm %bias, %x, %t, %one, %one : !row, !mat, !mat, !torch.int, !torch.int -> !mat
  %y = torch.aten.relu %p : !mat -> !mat
  return %y : !mat
}

// CHECK-NEXT: @residual_softmax: kernel: rows: aten._softmax, aten.add.Tensor
func.func @residual_softmax(%x: !mat, %y: !mat) -> (!mat, !mat) {
  %one = torch.constant.int 1
  %false = torch.constant.bool false
  %sum = torch.aten.add.Tensor %x, %y, %one : !mat, !mat, !torch.int -> !mat
  %z = torch.aten._softmax %sum, %one, %false : !mat, !torch.int, !torch.bool -> !mat
  return %sum, %z : !mat, !mat
}

// The update is the epilogue of the product, and is written over the argument.
// CHECK-NEXT: @update: kernel: matmul: aten.mm, aten.sub.Tensor
// IR-LABEL:   util.func public @update(
// IR-NOT:     stream.resource.alloc
// IR:         util.return
func.func @update(%w: !mat, %g: !mat) -> (!mat {fxkiln.updates = 0}) {
  %one = torch.constant.int 1
  %p = torch.aten.mm %g, %g : !mat, !mat -> !mat
  %y = torch.aten.sub.Tensor %w, %p, %one : !mat, !mat, !torch.int -> !mat
  return %y : !mat
}

// Both halves are written from the product's epilogue.
// CHECK-NEXT: @concatenation: kernel: matmul: aten.cat, aten.mm, aten.neg, aten.relu
func.func @concatenation(%x: !mat, %w: !mat) -> !torch.vtensor<[32,64],f32> {
  %one = torch.constant.int 1
  %p = torch.aten.mm %x, %w : !mat, !mat -> !mat
  %a = torch.aten.relu %p : !mat -> !mat
  %b = torch.aten.neg %p : !mat -> !mat
  %parts = torch.prim.ListConstruct %a, %b : (!mat, !mat) -> !torch.list<vtensor>
  %y = torch.aten.cat %parts, %one : !torch.list<vtensor>, !torch.int -> !torch.vtensor<[32,64],f32>
  return %y : !torch.vtensor<[32,64],f32>
}

// CHECK-NEXT: @attention: kernel: attention: aten._softmax, aten.mm, aten.t
// APART:      @attention: kernel: matmul
// APART-NEXT: @attention: kernel: rows
func.func @attention(%q: !mat, %k: !mat, %v: !mat) -> !mat {
  %one = torch.constant.int 1
  %false = torch.constant.bool false
  %t = torch.aten.t %k : !mat -> !mat
  %scores = torch.aten.mm %q, %t : !mat, !mat -> !mat
  %p = torch.aten._softmax %scores, %one, %false : !mat, !torch.int, !torch.bool -> !mat
  %y = torch.aten.mm %p, %v : !mat, !mat -> !mat
  return %y : !mat
}

func.func @keeps_shared_scores(%q: !mat, %k: !mat, %v: !mat) -> (!mat, !mat) {
  %one = torch.constant.int 1
  %false = torch.constant.bool false
  %scores = torch.aten.mm %q, %k : !mat, !mat -> !mat
  %p = torch.aten._softmax %scores, %one, %false : !mat, !torch.int, !torch.bool -> !mat
  %y = torch.aten.mm %p, %v : !mat, !mat -> !mat
  return %y, %p : !mat, !mat
}

func.func @keeps_softmax_over_queries(%q: !mat, %k: !mat, %v: !mat) -> !mat {
  %zero = torch.constant.int 0
  %false = torch.constant.bool false
  %scores = torch.aten.mm %q, %k : !mat, !mat -> !mat
  %p = torch.aten._softmax %scores, %zero, %false : !mat, !torch.int, !torch.bool -> !mat
  %y = torch.aten.mm %p, %v : !mat, !mat -> !mat
  return %y : !mat
}

func.func @keeps_squared_probabilities(%q: !mat, %k: !mat, %v: !mat) -> !mat {
  %one = torch.constant.int 1
  %false = torch.constant.bool false
  %scores = torch.aten.mm %q, %k : !mat, !mat -> !mat
  %p = torch.aten._softmax %scores, %one, %false : !mat, !torch.int, !torch.bool -> !mat
  %square = torch.aten.mul.Tensor %p, %p : !mat, !mat -> !mat
  %y = torch.aten.mm %square, %v : !mat, !mat -> !mat
  return %y : !mat
}

!wide = !torch.vtensor<[32,640],f32>
func.func @keeps_a_wide_head(%q: !mat, %k: !mat, %v: !wide) -> !wide {
  %one = torch.constant.int 1
  %false = torch.constant.bool false
  %scores = torch.aten.mm %q, %k : !mat, !mat -> !mat
  %p = torch.aten._softmax %scores, %one, %false : !mat, !torch.int, !torch.bool -> !mat
  %y = torch.aten.mm %p, %v : !mat, !wide -> !wide
  return %y : !wide
}
