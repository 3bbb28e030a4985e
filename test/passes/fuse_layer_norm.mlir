// RUN: fxkiln-opt %s --fuse-layer-norm | FileCheck %s
// RUN: fxkiln-opt %s --fuse-layer-norm --explain | FileCheck %s --check-prefix=WHY

!mat = !torch.vtensor<[4,8],f32>
!col = !torch.vtensor<[4,1],f32>
!row = !torch.vtensor<[1,8],f32>
!dynamic = !torch.vtensor<[4,?],f32>

// CHECK-LABEL: func.func @fuses(
// CHECK-SAME:    %[[X:[^:]+]]:
// CHECK-NOT:   torch.aten.var_mean
// CHECK:       %[[Y:[^ :,]+]]{{.+}} = torch.aten.native_layer_norm %[[X]],
// CHECK-NEXT:  return %[[Y]]
func.func @fuses(%x: !mat) -> !mat {
  %true = torch.constant.bool true
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.000000e-05
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %var, %mean = torch.aten.var_mean.correction %x, %dims, %zero, %true : !mat, !torch.list<int>, !torch.int, !torch.bool -> !col, !col
  %padded = torch.aten.add.Scalar %var, %eps, %one : !col, !torch.float, !torch.int -> !col
  %scale = torch.aten.rsqrt %padded : !col -> !col
  %centred = torch.aten.sub.Tensor %x, %mean, %one : !mat, !col, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %centred, %scale : !mat, !col -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_corrected(
// CHECK:       torch.aten.var_mean
// WHY: @keeps_corrected: declined: the variance is corrected for bias
func.func @keeps_corrected(%x: !mat) -> !mat {
  %true = torch.constant.bool true
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.000000e-05
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %var, %mean = torch.aten.var_mean.correction %x, %dims, %one, %true : !mat, !torch.list<int>, !torch.int, !torch.bool -> !col, !col
  %padded = torch.aten.add.Scalar %var, %eps, %one : !col, !torch.float, !torch.int -> !col
  %scale = torch.aten.rsqrt %padded : !col -> !col
  %centred = torch.aten.sub.Tensor %x, %mean, %one : !mat, !col, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %centred, %scale : !mat, !col -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_first_axis(
// CHECK:       torch.aten.var_mean
// WHY: @keeps_first_axis: declined: the statistics are not over the last axes
func.func @keeps_first_axis(%x: !mat) -> !mat {
  %true = torch.constant.bool true
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.000000e-05
  %dims = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %var, %mean = torch.aten.var_mean.correction %x, %dims, %zero, %true : !mat, !torch.list<int>, !torch.int, !torch.bool -> !row, !row
  %padded = torch.aten.add.Scalar %var, %eps, %one : !row, !torch.float, !torch.int -> !row
  %scale = torch.aten.rsqrt %padded : !row -> !row
  %centred = torch.aten.sub.Tensor %x, %mean, %one : !mat, !row, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %centred, %scale : !mat, !row -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_dynamic(
// CHECK:       torch.aten.var_mean
// WHY: @keeps_dynamic: declined: the statistics are over a dynamic size
func.func @keeps_dynamic(%x: !dynamic) -> !dynamic {
  %true = torch.constant.bool true
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.000000e-05
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %var, %mean = torch.aten.var_mean.correction %x, %dims, %zero, %true : !dynamic, !torch.list<int>, !torch.int, !torch.bool -> !col, !col
  %padded = torch.aten.add.Scalar %var, %eps, %one : !col, !torch.float, !torch.int -> !col
  %scale = torch.aten.rsqrt %padded : !col -> !col
  %centred = torch.aten.sub.Tensor %x, %mean, %one : !dynamic, !col, !torch.int -> !dynamic
  %y = torch.aten.mul.Tensor %centred, %scale : !dynamic, !col -> !dynamic
  return %y : !dynamic
}

// CHECK-LABEL: func.func @keeps_shared_scale(
// CHECK:       torch.aten.var_mean
// WHY: @keeps_shared_scale: declined: an intermediate has another user
func.func @keeps_shared_scale(%x: !mat) -> (!mat, !col) {
  %true = torch.constant.bool true
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %eps = torch.constant.float 1.000000e-05
  %dims = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %var, %mean = torch.aten.var_mean.correction %x, %dims, %zero, %true : !mat, !torch.list<int>, !torch.int, !torch.bool -> !col, !col
  %padded = torch.aten.add.Scalar %var, %eps, %one : !col, !torch.float, !torch.int -> !col
  %scale = torch.aten.rsqrt %padded : !col -> !col
  %centred = torch.aten.sub.Tensor %x, %mean, %one : !mat, !col, !torch.int -> !mat
  %y = torch.aten.mul.Tensor %centred, %scale : !mat, !col -> !mat
  return %y, %scale : !mat, !col
}
