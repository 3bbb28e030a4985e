// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain | FileCheck %s
// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --skip winograd | FileCheck %s --check-prefix=BY-TAP

!image = !torch.vtensor<[2,26,26,16],f32>
!strips = !torch.vtensor<[2,24,26,16,3],f32>
!windows = !torch.vtensor<[2,24,24,16,3,3],f32>
!patches = !torch.vtensor<[1152,144],f32>
!gradient = !torch.vtensor<[1152,16],f32>
!turned = !torch.vtensor<[16,1152],f32>
!filters = !torch.vtensor<[16,144],f32>

// Both operands are transformed, multiplied, and transformed back.
// CHECK:      @main: kernel: elementwise
// CHECK-NEXT: @main: kernel: elementwise
// CHECK:      @main: kernel: matmul
// CHECK-NEXT: @main: kernel: winograd

// Without Winograd there is a product for each tap, which reads whole vectors of channels.
// BY-TAP-NOT: vector.gather
// BY-TAP:     func.func @matmul
// BY-TAP-NOT: vector.gather
// BY-TAP:     util.func public @main
func.func @main(%gradient: !gradient, %x: !image) -> !filters {
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %three = torch.constant.int 3
  %places = torch.constant.int 1152
  %taps = torch.constant.int 144
  %strips = torch.aten.unfold %x, %one, %three, %one : !image, !torch.int, !torch.int, !torch.int -> !strips
  %windows = torch.aten.unfold %strips, %two, %three, %one : !strips, !torch.int, !torch.int, !torch.int -> !windows
  %shape = torch.prim.ListConstruct %places, %taps : (!torch.int, !torch.int) -> !torch.list<int>
  %patches = torch.aten.view %windows, %shape : !windows, !torch.list<int> -> !patches
  %turned = torch.aten.t %gradient : !gradient -> !turned
  %y = torch.aten.mm %turned, %patches : !turned, !patches -> !filters
  return %y : !filters
}
