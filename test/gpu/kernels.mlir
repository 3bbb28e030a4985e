// RUN: fxkiln-opt %s --pipeline cuda:sm_80 | FileCheck %s --check-prefix=CUDA
// RUN: fxkiln-opt %s --pipeline vulkan:amd-plain | FileCheck %s --check-prefix=VULKAN
// RUN: fxkiln-opt %s --pipeline cuda:sm_80 --skip group-kernels | FileCheck %s --check-prefix=APART

!mat = !torch.vtensor<[64,256],f16>
!weight = !torch.vtensor<[256,256],f16>

// Two products of one input share a launch, in which tiles are copied asynchronously to the tensor cores.
// CUDA:      func.func @[[KERNEL:matmul_mma_[0-9]+]](
// CUDA:      cp.async.cg.shared.global
// CUDA:      nvvm.barrier
// CUDA:      ldmatrix.sync.aligned.m8n8.x4.trans
// CUDA:      mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32

// The launch is recorded in a function of its own, which the entry point calls and the runtime can too.
// CUDA-LABEL: util.func public @main.record(
// CUDA:      %[[FUNCTION:.+]] = hal.executable.lookup.function {{.*}}@[[KERNEL]])
// CUDA:      hal.command_buffer.dispatch{{.*}}[%[[FUNCTION]]]
// CUDA:      hal.command_buffer.execution_barrier
// CUDA-NOT:  hal.command_buffer.dispatch
// CUDA-LABEL: util.func public @main(
// CUDA:      util.call @main.record(
// CUDA:      hal.device.queue.execute

// VULKAN:     func.func @[[KERNEL:matmul_[0-9]+]](
// VULKAN:     spirv.Load "PhysicalStorageBuffer" {{.*}} : vector<4xf16>
// VULKAN:     spirv.ControlBarrier
// VULKAN:     spirv.GL.Fma {{.*}} : vector<4xf32>
// VULKAN:     stream.cmd.dispatch {{.*}}@[[KERNEL]][
// VULKAN-NOT: stream.cmd.dispatch

// APART-LABEL:   util.func public @main.record(
// APART-COUNT-2: hal.command_buffer.dispatch
func.func @main(%x: !mat, %u: !weight, %v: !weight) -> (!mat, !mat) {
  %a = torch.aten.mm %x, %u : !mat, !weight -> !mat
  %b = torch.aten.mm %x, %v : !mat, !weight -> !mat
  return %a, %b : !mat, !mat
}
