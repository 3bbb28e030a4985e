// Graphs. Nodes run in the order in which they were added, which their dependencies always allow.
#include <vector>

#include "driver/api.h"
#include "driver/work.h"

namespace {

using Node = u64;

struct Graph {
  std::vector<Work> nodes;
  Context* context = nullptr;  // Once it is instantiated.

  Node add(Work work) {
    nodes.push_back(std::move(work));
    return nodes.size();
  }
};

// CUDA_MEMSET_NODE_PARAMS.
struct FillRequest {
  u64 to, pitch;
  u32 value, width;
  u64 elements, height;
};

// CUDA_MEMCPY3D, of which only one row is ever asked for.
struct CopyRequest {
  struct Side {
    u64 x, y, z, level;
    u32 memory_type;
    u64 host, device, array, reserved, pitch, height;

    u64 address() const {
      constexpr u32 HOST = 1;
      return (memory_type == HOST ? host : device) + x;
    }
  };
  Side from, to;
  u64 size, height, depth;
};

void cuGraphCreate(Graph** graph, u32) { *graph = new Graph; }
API(NO_CONTEXT, cuGraphCreate);

void cuGraphDestroy(Graph* graph) { delete graph; }
API(NO_CONTEXT, cuGraphDestroy);

void cuGraphAddEmptyNode(Node* node, Graph* graph, const Node*, u64) {
  *node = graph->add([] {});
}
API(NO_CONTEXT, cuGraphAddEmptyNode);

void cuGraphAddKernelNode(Node* node, Graph* graph, const Node*, u64, const LaunchRequest* request) {
  *node = graph->add(launching(*request, current_context()));
}
API(CONTEXT, cuGraphAddKernelNode);

void cuGraphAddMemsetNode(Node* node, Graph* graph, const Node*, u64, const FillRequest* fill,
                          Context* context) {
  require(context, INVALID_CONTEXT, "a fill node needs a context");
  *node = graph->add(filling(fill->to, fill->value, fill->width, fill->elements, *context));
}
API(CONTEXT, cuGraphAddMemsetNode);

void cuGraphAddMemcpyNode(Node* node, Graph* graph, const Node*, u64, const CopyRequest* copy) {
  *node = graph->add(copying(copy->to.address(), copy->from.address(), copy->size));
}
API(CONTEXT, cuGraphAddMemcpyNode);

void cuGraphInstantiate(Graph** executable, Graph* graph) {
  *executable = new Graph{graph->nodes, &current_context()};
  count("live_graphs");
}
API(CONTEXT, cuGraphInstantiate);

void cuGraphExecDestroy(Graph* executable) {
  delete executable;
  count("live_graphs", -1);
}
API(NO_CONTEXT, cuGraphExecDestroy);

void cuGraphLaunch(Graph* executable, Stream* stream) {
  Context& context = context_of(stream);
  require(executable->context == &context, INVALID_HANDLE, "the graph is not of the stream's context");
  context.queue.insert(context.queue.end(), executable->nodes.begin(), executable->nodes.end());
}
API(CONTEXT, cuGraphLaunch);

}  // namespace
