// RUN: fxkiln-opt %s --lower-to-loops | FileCheck %s

!mat = !torch.vtensor<[4,8],f32>
!turned = !torch.vtensor<[8,4],f32>
!square = !torch.vtensor<[4,4],f32>

// CHECK: Pipeline(target="cpu", after="lower-to-loops")

// A view is no nest, and neither is what nothing reads.
// CHECK-LABEL: def product_with_a_transpose(in0: f32[4, 8]):
// CHECK-NEXT: w0 = weight(f32[4, 8], name="w")
// CHECK-NEXT: out0 = output(f32[4, 4]
// CHECK-NEXT: with Contraction(b < 1, m < 4, n < 4, dtype="f32", k=[k < 8]
// CHECK-NEXT: lhs = in0[m, k]
// CHECK-NEXT: rhs = w0[n, k]
// CHECK-NEXT: out0[m, n] = result
// CHECK-NEXT: return out0
func.func @product_with_a_transpose(%x: !mat, %w: !mat {fxkiln.weight = "w"}) -> !square {
  %unused = torch.aten.exp %x : !mat -> !mat
  %t = torch.aten.t %w : !mat -> !turned
  %y = torch.aten.mm %x, %t : !mat, !turned -> !square
  return %y : !square
}

// CHECK-LABEL: def guarded_lookup(
// CHECK:      with Check([i0 < 2], message="index out of range for a dimension of size 4 in aten.index_select
// CHECK:      out0[i0, i1] = in0[lookup(in1[i0], 4), i1]
func.func @guarded_lookup(%x: !mat, %at: !torch.vtensor<[2],si64>) -> !torch.vtensor<[2,8],f32> {
  %zero = torch.constant.int 0
  %y = torch.aten.index_select %x, %zero, %at : !mat, !torch.int, !torch.vtensor<[2],si64> -> !torch.vtensor<[2,8],f32>
  return %y : !torch.vtensor<[2,8],f32>
}
