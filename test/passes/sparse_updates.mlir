// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain | FileCheck %s
// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain --skip sparse-updates | FileCheck %s --check-prefix=DENSE

!table = !torch.vtensor<[1000,16],f32>
!rows = !torch.vtensor<[8,16],f32>
!index = !torch.vtensor<[8,16],si64>

// The places are cleared, summed into, updated, and written back.
// CHECK:      @descends: kernel: guard
// CHECK-NEXT: @descends: kernel: scatter
// CHECK-NEXT: @descends: kernel: scatter
// CHECK-NEXT: @descends: kernel: elementwise: aten.sub.Tensor
// CHECK-NEXT: @descends: kernel: scatter: aten.sub.Tensor
// DENSE:      @descends: kernel: guard
// DENSE-NEXT: @descends: kernel: elementwise
// DENSE-NEXT: @descends: kernel: scatter
// DENSE-NEXT: @descends: kernel: elementwise: aten.sub.Tensor
func.func @descends(%table: !table, %index: !index, %gradient: !rows) -> (!table {fxkiln.updates = 0}) {
  %zero = torch.constant.int 0
  %two = torch.constant.int 2
  %zeros = torch.vtensor.literal(dense<0.0> : tensor<1000x16xf32>) : !table
  %sum = torch.aten.scatter_add %zeros, %zero, %index, %gradient : !table, !torch.int, !index, !rows -> !table
  %new = torch.aten.sub.Tensor %table, %sum, %two : !table, !table, !torch.int -> !table
  return %new : !table
}

// CHECK-NEXT: @changes_every_element: kernel: guard
// CHECK-NEXT: @changes_every_element: kernel: elementwise
// CHECK-NEXT: @changes_every_element: kernel: scatter
// CHECK-NEXT: @changes_every_element: kernel: elementwise: aten.mul.Tensor
func.func @changes_every_element(%table: !table, %index: !index, %gradient: !rows) -> (!table {fxkiln.updates = 0}) {
  %zero = torch.constant.int 0
  %zeros = torch.vtensor.literal(dense<0.0> : tensor<1000x16xf32>) : !table
  %sum = torch.aten.scatter_add %zeros, %zero, %index, %gradient : !table, !torch.int, !index, !rows -> !table
  %new = torch.aten.mul.Tensor %table, %sum : !table, !table -> !table
  return %new : !table
}
