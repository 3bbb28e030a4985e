// RUN: fxkiln-opt %s --fold-constants | FileCheck %s

!f32 = !torch.vtensor<[4],f32>
!f16 = !torch.vtensor<[4],f16>
!i64 = !torch.vtensor<[4],si64>

// CHECK-LABEL: func.func @drops_neutral_operands(
// CHECK-SAME:    %[[X:[^:]+]]:
// CHECK-NEXT:  return %[[X]]
func.func @drops_neutral_operands(%x: !f32) -> !f32 {
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %a = torch.aten.mul.Scalar %x, %one : !f32, !torch.int -> !f32
  %b = torch.aten.add.Scalar %a, %zero, %one : !f32, !torch.int, !torch.int -> !f32
  return %b : !f32
}

// CHECK-LABEL: func.func @keeps_promotion(
// CHECK:       torch.aten.div.Scalar
func.func @keeps_promotion(%x: !i64) -> !f32 {
  %one = torch.constant.int 1
  %y = torch.aten.div.Scalar %x, %one : !i64, !torch.int -> !f32
  return %y : !f32
}

// CHECK-LABEL: func.func @drops_only_an_exact_round_trip(
// CHECK-SAME:    %[[H:[^:]+]]: {{[^%]+}}%[[X:[^:]+]]:
// CHECK:       %[[ROUNDED:.+]] = torch.prims.convert_element_type %[[X]],
// CHECK-NEXT:  %[[WIDE:.+]] = torch.prims.convert_element_type %[[ROUNDED]],
// CHECK-NEXT:  return %[[H]], %[[WIDE]]
func.func @drops_only_an_exact_round_trip(%h: !f16, %x: !f32) -> (!f16, !f32) {
  %half = torch.constant.int 5
  %single = torch.constant.int 6
  %a = torch.prims.convert_element_type %h, %single : !f16, !torch.int -> !f32
  %b = torch.prims.convert_element_type %a, %half : !f32, !torch.int -> !f16
  %c = torch.prims.convert_element_type %x, %half : !f32, !torch.int -> !f16
  %d = torch.prims.convert_element_type %c, %single : !f16, !torch.int -> !f32
  return %b, %d : !f16, !f32
}

// CHECK-LABEL: func.func @folds_a_view_of_full(
// CHECK:       %[[Y:.+]] = torch.aten.full {{.+}} -> !torch.vtensor<[1,4],f32>
// CHECK-NEXT:  return %[[Y]]
func.func @folds_a_view_of_full() -> !torch.vtensor<[1,4],f32> {
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %four = torch.constant.int 4
  %size = torch.prim.ListConstruct %four : (!torch.int) -> !torch.list<int>
  %x = torch.aten.full %size, %four, %none, %none, %none, %none : !torch.list<int>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.none -> !f32
  %y = torch.aten.unsqueeze %x, %zero : !f32, !torch.int -> !torch.vtensor<[1,4],f32>
  return %y : !torch.vtensor<[1,4],f32>
}
