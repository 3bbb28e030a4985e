// RUN: fxkiln-opt %s --fuse-softmax | FileCheck %s
// RUN: fxkiln-opt %s --fuse-softmax --explain | FileCheck %s --check-prefix=WHY

!mat = !torch.vtensor<[4,8],f32>
!col = !torch.vtensor<[4,1],f32>
!row = !torch.vtensor<[1,8],f32>

// CHECK-LABEL: func.func @fuses(
// CHECK-SAME:    %[[X:[^:]+]]:
// CHECK-NOT:   torch.aten.exp
// CHECK:       %[[Y:[^ :,]+]] = torch.aten._softmax %[[X]],
// CHECK-NEXT:  return %[[Y]]
func.func @fuses(%x: !mat) -> !mat {
  %true = torch.constant.bool true
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %last = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %summed = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %max = torch.aten.amax %x, %last, %true : !mat, !torch.list<int>, !torch.bool -> !col
  %shifted = torch.aten.sub.Tensor %x, %max, %one : !mat, !col, !torch.int -> !mat
  %powers = torch.aten.exp %shifted : !mat -> !mat
  %sum = torch.aten.sum.dim_IntList %powers, %summed, %true, %none : !mat, !torch.list<int>, !torch.bool, !torch.none -> !col
  %y = torch.aten.div.Tensor %powers, %sum : !mat, !col -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_other_axis(
// CHECK:       torch.aten.exp
// WHY: @keeps_other_axis: declined: the maximum and the sum are not over one and the same axis
func.func @keeps_other_axis(%x: !mat) -> !mat {
  %true = torch.constant.bool true
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %last = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %summed = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %max = torch.aten.amax %x, %last, %true : !mat, !torch.list<int>, !torch.bool -> !col
  %shifted = torch.aten.sub.Tensor %x, %max, %one : !mat, !col, !torch.int -> !mat
  %powers = torch.aten.exp %shifted : !mat -> !mat
  %sum = torch.aten.sum.dim_IntList %powers, %summed, %true, %none : !mat, !torch.list<int>, !torch.bool, !torch.none -> !row
  %y = torch.aten.div.Tensor %powers, %sum : !mat, !row -> !mat
  return %y : !mat
}

// CHECK-LABEL: func.func @keeps_shared_powers(
// CHECK:       torch.aten.exp
// WHY: @keeps_shared_powers: declined: an intermediate has another user
func.func @keeps_shared_powers(%x: !mat) -> (!mat, !mat) {
  %true = torch.constant.bool true
  %none = torch.constant.none
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %last = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %summed = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %max = torch.aten.amax %x, %last, %true : !mat, !torch.list<int>, !torch.bool -> !col
  %shifted = torch.aten.sub.Tensor %x, %max, %one : !mat, !col, !torch.int -> !mat
  %powers = torch.aten.exp %shifted : !mat -> !mat
  %sum = torch.aten.sum.dim_IntList %powers, %summed, %true, %none : !mat, !torch.list<int>, !torch.bool, !torch.none -> !col
  %y = torch.aten.div.Tensor %powers, %sum : !mat, !col -> !mat
  return %y, %powers : !mat, !mat
}
