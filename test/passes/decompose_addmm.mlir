// RUN: fxkiln-opt %s --decompose-addmm | FileCheck %s

!mat = !torch.vtensor<[4,4],f32>
!row = !torch.vtensor<[4],f32>
!half = !torch.vtensor<[4,4],f16>

// CHECK-LABEL: func.func @plain(
// CHECK-SAME:    %[[X:[^:]+]]: {{[^%]+}}%[[BIAS:[^:]+]]:
// CHECK:       %[[P:.+]] = torch.aten.mm %[[X]], %[[X]]
// CHECK-NEXT:  %[[Y:.+]] = torch.aten.add.Tensor %[[P]], %[[BIAS]],
// CHECK-NEXT:  return %[[Y]]
func.func @plain(%x: !mat, %bias: !row) -> !mat {
  %one = torch.constant.int 1
  %y = torch.aten.addmm %bias, %x, %x, %one, %one : !row, !mat, !mat, !torch.int, !torch.int -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @scaled_without_bias(
// CHECK:       %[[P:.+]] = torch.aten.mm
// CHECK-NEXT:  %[[Y:.+]] = torch.aten.mul.Scalar %[[P]],
// CHECK-NEXT:  return %[[Y]]
func.func @scaled_without_bias(%x: !mat, %bias: !row) -> !mat {
  %zero = torch.constant.int 0
  %two = torch.constant.int 2
  %y = torch.aten.addmm %bias, %x, %x, %zero, %two : !row, !mat, !mat, !torch.int, !torch.int -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @half_is_rounded_once(
// CHECK:       %[[P:.+]] = torch.operator "torch.aten.mm.dtype"{{.+}} -> !torch.vtensor<[4,4],f32>
// CHECK:       %[[SUM:.+]] = torch.aten.add.Tensor %[[P]],
// CHECK:       torch.prims.convert_element_type %[[SUM]],
func.func @half_is_rounded_once(%x: !half) -> !half {
  %one = torch.constant.int 1
  %y = torch.aten.addmm %x, %x, %x, %one, %one : !half, !half, !half, !torch.int, !torch.int -> !half
  return %y : !half
}

// CHECK-LABEL: func.func @batches_of_halves(
// CHECK:       %[[P:.+]] = torch.operator "torch.aten.bmm.dtype"{{.+}} -> !torch.vtensor<[2,4,4],f32>
// CHECK:       torch.aten.mul.Scalar %[[P]],
func.func @batches_of_halves(%x: !torch.vtensor<[2,4,4],f16>, %bias: !half) -> !torch.vtensor<[2,4,4],f16> {
  %two = torch.constant.int 2
  %y = torch.aten.baddbmm %bias, %x, %x, %two, %two : !half, !torch.vtensor<[2,4,4],f16>, !torch.vtensor<[2,4,4],f16>, !torch.int, !torch.int -> !torch.vtensor<[2,4,4],f16>
  return %y : !torch.vtensor<[2,4,4],f16>
}
