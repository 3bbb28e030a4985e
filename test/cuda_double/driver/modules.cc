// Loading modules, and launching their kernels.
#include <algorithm>
#include <cstring>

#include "allocations.h"
#include "driver/api.h"
#include "driver/work.h"
#include "ptx/interpreter.h"

struct Function {
  std::string name;
  std::shared_ptr<Kernel> kernel;
  Context* context;
};

Work launching(const LaunchRequest& request, const Context& context) {
  const Function& function = *request.function;
  if (call_log()) fprintf(call_log(), "    %s\n", function.name.c_str());
  require(function.context == &current_context(), INVALID_HANDLE, "the kernel is not of the current context");
  require(function.context == &context, INVALID_HANDLE, "the kernel is not of the stream's context");
  Launch launch{.kernel = function.kernel, .device = context.device, .shared_bytes = request.shared_bytes};
  std::copy_n(request.grid, 3, launch.grid);
  std::copy_n(request.block, 3, launch.block);
  prepare(launch, request.arguments);
  return [launch] {
    if (!settings.dry) execute(launch);
  };
}

namespace {

struct Module {
  std::map<std::string, Function> functions;
  std::vector<u64> variables;
  Context* context;
};

void cuModuleLoadDataEx(Module** module, const char* image) {
  require(strncmp(image, "\177ELF", 4), NOT_SUPPORTED, "the double runs PTX, not cubins");
  Context& context = current_context();
  Program program = parse_ptx(image, context.device);
  bool runs_here = program.is_arch_specific ? program.arch == settings.arch : program.arch <= settings.arch;
  require(runs_here, NO_BINARY_FOR_GPU, "the PTX is for another device");
  *module = new Module{.variables = program.variables, .context = &context};
  for (auto& [name, kernel] : program.kernels) (*module)->functions[name] = {name, kernel, &context};
}
API(CONTEXT, cuModuleLoadDataEx);

void cuModuleUnload(Module* module) {
  for (u64 start : module->variables) module->context->queue.push_back([start] { release(start); });
  delete module;
}
API(NO_CONTEXT, cuModuleUnload);

void cuModuleGetFunction(Function** function, Module* module, const char* name) {
  if (!module->functions.count(name)) fail(NOT_FOUND, std::string("no kernel ") + name);
  *function = &module->functions[name];
}
API(CONTEXT, cuModuleGetFunction);

void cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
  if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
  allow_shared_memory(*function->kernel, value, shared_memory_limit());
}
API(CONTEXT, cuFuncSetAttribute);

void cuLaunchKernel(Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                    u32 block_z, u32 shared_bytes, Stream* stream, void** arguments) {
  LaunchRequest request{
      function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, arguments};
  Context& context = context_of(stream);
  context.queue.push_back(launching(request, context));
}
API(CONTEXT, cuLaunchKernel);

void cuTensorMapEncodeTiled(TensorMap* map, int type, u32 rank, u64 address, const u64* sizes,
                            const u64* strides, const u32* box, const u32*, int, u32 swizzle) {
  constexpr u32 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // By CUtensorMapDataType.
  *map = {.address = address, .rank = rank, .element_bytes = ELEMENT_BYTES[type], .swizzle = swizzle};
  std::copy_n(sizes, rank, map->sizes);
  std::copy_n(box, rank, map->box);
  std::copy_n(strides, rank - 1, map->strides);
}
API(CONTEXT, cuTensorMapEncodeTiled);

}  // namespace
