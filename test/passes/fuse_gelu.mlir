// RUN: fxkiln-opt %s --fuse-gelu | FileCheck %s
// RUN: fxkiln-opt %s --fuse-gelu --explain | FileCheck %s --check-prefix=WHY

!mat = !torch.vtensor<[4,8],f32>

// CHECK-LABEL: func.func @fuses(
// CHECK-SAME:    %[[X:[^:]+]]:
// CHECK-NOT:   torch.aten.erf
// CHECK:       %[[Y:[^ :,]+]] = torch.aten.gelu %[[X]],
// CHECK-NEXT:  return %[[Y]]
func.func @fuses(%x: !mat) -> !mat {
  %one = torch.constant.int 1
  %half = torch.constant.float 5.000000e-01
  %scale = torch.constant.float 0.70710678118654757
  %halved = torch.aten.mul.Scalar %x, %half : !mat, !torch.float -> !mat
  %scaled = torch.aten.mul.Scalar %x, %scale : !mat, !torch.float -> !mat
  %erf = torch.aten.erf %scaled : !mat -> !mat
  %gate = torch.aten.add.Scalar %erf, %one, %one : !mat, !torch.int, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %halved, %gate : !mat, !mat -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_other_constant(
// CHECK:       torch.aten.erf
// WHY: @keeps_other_constant: declined: the constants are not GELU's
func.func @keeps_other_constant(%x: !mat) -> !mat {
  %one = torch.constant.int 1
  %half = torch.constant.float 5.000000e-01
  %scale = torch.constant.float 0.7071
  %halved = torch.aten.mul.Scalar %x, %half : !mat, !torch.float -> !mat
  %scaled = torch.aten.mul.Scalar %x, %scale : !mat, !torch.float -> !mat
  %erf = torch.aten.erf %scaled : !mat -> !mat
  %gate = torch.aten.add.Scalar %erf, %one, %one : !mat, !torch.int, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %halved, %gate : !mat, !mat -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_shared_gate(
// CHECK:       torch.aten.erf
// WHY: @keeps_shared_gate: declined: an intermediate has another user
func.func @keeps_shared_gate(%x: !mat) -> (!mat, !mat) {
  %one = torch.constant.int 1
  %half = torch.constant.float 5.000000e-01
  %scale = torch.constant.float 0.70710678118654757
  %halved = torch.aten.mul.Scalar %x, %half : !mat, !torch.float -> !mat
  %scaled = torch.aten.mul.Scalar %x, %scale : !mat, !torch.float -> !mat
  %erf = torch.aten.erf %scaled : !mat -> !mat
  %gate = torch.aten.add.Scalar %erf, %one, %one : !mat, !torch.int, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %halved, %gate : !mat, !mat -> !mat
  return %y, %gate : !mat, !mat
}
