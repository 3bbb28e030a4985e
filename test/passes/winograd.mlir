// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain | FileCheck %s
// RUN: fxkiln-opt %s --pipeline cpu:x86-64-v3 --explain --skip winograd | FileCheck %s --check-prefix=DIRECT

!image = !torch.vtensor<[1,32,26,26],f32>
!filters = !torch.vtensor<[32,32,3,3],f32>
!full = !torch.vtensor<[1,32,24,24],f32>
!half = !torch.vtensor<[1,32,12,12],f32>
!ints = !torch.list<int>

// The filters are transformed at load, and the ReLU is the epilogue of the output's transform.
// CHECK:      @slides: at load: elementwise
// CHECK:      @slides: kernel: elementwise: aten.convolution
// CHECK-NEXT: @slides: kernel: convolution
// CHECK-NEXT: @slides: kernel: winograd: aten.convolution, aten.relu
// DIRECT:     @slides: kernel: convolution: aten.convolution, aten.relu
func.func @slides(%x: !image, %w: !filters {fxkiln.weight = "w"}) -> !full {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %none = torch.constant.none
  %false = torch.constant.bool false
  %zeros = torch.prim.ListConstruct %zero, %zero : (!torch.int, !torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %ones, %zeros, %ones, %false, %zeros, %one
    : !image, !filters, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !full
  %z = torch.aten.relu %y : !full -> !full
  return %z : !full
}

// CHECK:     @strides: kernel: convolution
// CHECK-NOT: winograd
func.func @strides(%x: !image, %w: !filters {fxkiln.weight = "w"}) -> !half {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %none = torch.constant.none
  %false = torch.constant.bool false
  %zeros = torch.prim.ListConstruct %zero, %zero : (!torch.int, !torch.int) -> !ints
  %ones = torch.prim.ListConstruct %one, %one : (!torch.int, !torch.int) -> !ints
  %twos = torch.prim.ListConstruct %two, %two : (!torch.int, !torch.int) -> !ints
  %y = torch.aten.convolution %x, %w, %none, %twos, %zeros, %ones, %false, %zeros, %one
    : !image, !filters, !torch.none, !ints, !ints, !ints, !torch.bool, !ints, !torch.int -> !half
  return %y : !half
}
