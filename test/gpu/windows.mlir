// RUN: fxkiln-opt %s --pipeline cuda:sm_80 --explain | FileCheck %s
// RUN: fxkiln-opt %s --pipeline cuda:sm_80 --explain --skip fuse-windows | FileCheck %s --check-prefix=APART

!image = !torch.vtensor<[1,8,20,20],f32>
!pointwise = !torch.vtensor<[32,8,1,1],f32>
!depthwise = !torch.vtensor<[32,1,3,3],f32>
!wide = !torch.vtensor<[1,32,20,20],f32>
!ints = !torch.list<int>

// CHECK:     @separable: kernel: convolution: aten.convolution, aten.relu
// CHECK-NOT: @separable: kernel
// APART:      @separable: kernel: convolution
// APART-NEXT: @separable: kernel: elementwise
func.func @separable(%x: !image, %p: !pointwise {fxkiln.weight = "p"}, %d: !depthwise {fxkiln.weight = "d"}) -> !wide {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %groups = torch.constant.int 32
  %none = torch.constant.none
  %false = torch.constant.bool false
  %zeros = torch.prim.ListConstruct %zero, %zero : (!torch.int, !torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %y = torch.aten.convolution %x, %p, %none, %ones, %zeros, %ones, %false, %zeros, %one
    : !image, !pointwise, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !wide
  %z = torch.aten.relu %y : !wide -> !wide
  %w = torch.aten.convolution %z, %d, %none, %ones, %ones, %ones, %false, %zeros, %groups
    : !wide, !depthwise, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !wide
  return %w : !wide
}
