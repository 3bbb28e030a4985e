// Contexts, and each thread's stack of them.
#include "driver/context.h"

#include <map>

#include "driver/api.h"

namespace {

auto& contexts = immortal<std::map<int, Context>>();

// Plain data, so that it still works while the thread's and the process's destructors run.
constexpr int MOST_NESTED = 64;
thread_local Context* stack[MOST_NESTED];
thread_local int depth = 0;

void cuDevicePrimaryCtxRetain(Context** context, int device) { *context = &context_of_device(device); }
API(NO_CONTEXT, cuDevicePrimaryCtxRetain);

void cuDevicePrimaryCtxRelease(int) {}
API(NO_CONTEXT, cuDevicePrimaryCtxRelease);

void cuCtxPushCurrent(Context* context) {
  bool exists = false;
  for (auto& [device, known] : contexts) exists |= context == &known;
  require(exists, INVALID_CONTEXT, "not a context");
  require(depth < MOST_NESTED, INVALID_VALUE, "contexts are pushed and never popped");
  stack[depth++] = context;
}
API(NO_CONTEXT, cuCtxPushCurrent);

void cuCtxPopCurrent(Context** popped) {
  Context& context = current_context();
  if (popped) *popped = &context;
  depth--;
}
API(NO_CONTEXT, cuCtxPopCurrent);

// Replaces the top of the stack. Null pops it.
void cuCtxSetCurrent(Context* context) {
  if (depth) depth--;
  if (context) cuCtxPushCurrent(context);
}
API(NO_CONTEXT, cuCtxSetCurrent);

void cuCtxGetCurrent(Context** context) { *context = depth ? stack[depth - 1] : nullptr; }
API(NO_CONTEXT, cuCtxGetCurrent);

void cuCtxGetDevice(int* device) { *device = current_context().device; }
API(CONTEXT, cuCtxGetDevice);

}  // namespace

void Context::finish_work() {
  try {
    for (; !queue.empty(); queue.pop_front()) queue.front()();
  } catch (const Fault& fault) {
    queue.clear();
    failure = fault.code;
    throw;
  }
}

Context& context_of_device(int device) {
  require(u64(device) < settings.devices || contexts.count(device), INVALID_DEVICE, "no such device");
  contexts[device].device = device;
  return contexts[device];
}

Context& current_context() {
  require(depth, INVALID_CONTEXT, "no context is current on this thread");
  return *stack[depth - 1];
}

void finish_work_everywhere() {
  for (auto& [device, context] : contexts) context.finish_work();
}

// For tests: lets contexts be used again after a fault, which a real driver never does.
EXPORT void cudaDoubleForgetFailures() {
  std::lock_guard guard(driver_lock());
  for (auto& [device, context] : contexts) context.failure = SUCCESS;
}
