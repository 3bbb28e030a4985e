// RUN: fxkiln-opt %s --pipeline cuda:sm_80 | FileCheck %s --check-prefix=CUDA
// RUN: fxkiln-opt %s --pipeline vulkan:amd | FileCheck %s --check-prefix=VULKAN
// RUN: fxkiln-opt %s --pipeline cuda:sm_80 --skip group-kernels | FileCheck %s --check-prefix=APART

!mat = !torch.vtensor<[64,256],f16>
!weight = !torch.vtensor<[256,256],f16>

// Two products of one input share a launch, in which tiles are copied asynchronously to the tensor cores.
// CUDA:      func.func @[[KERNEL:matmul_mma_[0-9]+]](
// CUDA:      cp.async.cg.shared.global
// CUDA:      nvvm.barrier
// CUDA:      ldmatrix.sync.aligned.m8n8.x4.trans
// CUDA:      mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
// CUDA:      stream.cmd.dispatch {{.*}}@[[KERNEL]][
// CUDA-NOT:  stream.cmd.dispatch

// VULKAN:     func.func @[[KERNEL:matmul_[0-9]+]](
// VULKAN:     spirv.Load "PhysicalStorageBuffer" {{.*}} : vector<4xf16>
// VULKAN:     spirv.ControlBarrier
// VULKAN:     spirv.GL.Fma {{.*}} : vector<4xf32>
// VULKAN:     stream.cmd.dispatch {{.*}}@[[KERNEL]][
// VULKAN-NOT: stream.cmd.dispatch

// APART-COUNT-2: stream.cmd.dispatch
func.func @main(%x: !mat, %u: !weight, %v: !weight) -> (!mat, !mat) {
  %a = torch.aten.mm %x, %u : !mat, !weight -> !mat
  %b = torch.aten.mm %x, %v : !mat, !weight -> !mat
  return %a, %b : !mat, !mat
}
