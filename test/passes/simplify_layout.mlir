// RUN: fxkiln-opt %s --simplify-layout | FileCheck %s

!wide = !torch.vtensor<[2,6],f32>
!tall = !torch.vtensor<[6,2],f32>
!flat = !torch.vtensor<[12],f32>
!square = !torch.vtensor<[3,3],f32>

// CHECK-LABEL: func.func @cancels_views(
// CHECK-SAME:    %[[X:[^:]+]]:
// CHECK-NEXT:  return %[[X]]
func.func @cancels_views(%x: !wide) -> !wide {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %any = torch.constant.int -1
  %flat = torch.prim.ListConstruct %any : (!torch.int) -> !torch.list<int>
  %wide = torch.prim.ListConstruct %two, %any : (!torch.int, !torch.int) -> !torch.list<int>
  %a = torch.aten.t %x : !wide -> !tall
  %b = torch.aten.transpose.int %a, %zero, %one : !tall, !torch.int, !torch.int -> !wide
  %c = torch.aten.view %b, %flat : !wide, !torch.list<int> -> !flat
  %d = torch.aten.view %c, %wide : !flat, !torch.list<int> -> !wide
  %e = torch.aten.slice.Tensor %d, %zero, %zero, %two, %one : !wide, !torch.int, !torch.int, !torch.int, !torch.int -> !wide
  %f = torch.aten.slice_scatter %x, %e, %zero, %zero, %two, %one : !wide, !wide, !torch.int, !torch.int, !torch.int, !torch.int -> !wide
  return %f : !wide
}

// CHECK-LABEL: func.func @keeps_a_square_transpose(
// CHECK:       torch.aten.t
func.func @keeps_a_square_transpose(%x: !square) -> !square {
  %y = torch.aten.t %x : !square -> !square
  return %y : !square
}

// CHECK-LABEL: func.func @keeps_a_slice_of_unknown_size(
// CHECK:       torch.aten.slice.Tensor
func.func @keeps_a_slice_of_unknown_size(%x: !torch.vtensor<[?],f32>) -> !torch.vtensor<[?],f32> {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %y = torch.aten.slice.Tensor %x, %zero, %zero, %one, %one : !torch.vtensor<[?],f32>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?],f32>
  return %y : !torch.vtensor<[?],f32>
}
