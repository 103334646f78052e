// The driver's calls for streams, events and graphs. Work is done before its call returns, and a
// graph's nodes run in the order in which they were added, which respects every edge.
#include "mock.h"

struct CUgraphNode_st {
  CUgraphNodeType type;
  const char *method, *arguments;
  CUgraph child;
};

struct CUgraph_st {
  CUgraphNode* nodes;
  size_t count;
};

struct CUstream_st {
  int card;
  CUgraph capture;
};

typedef struct CUgraphNode_st Work;

static __thread int captures;

int is_capturing(void) { return captures; }

static CUgraphNode append(CUgraph graph, Work work) {
  CUgraphNode node = malloc(sizeof work);
  *node = work;
  graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof node);
  return graph->nodes[graph->count++] = node;
}

static CUresult submit(CUstream stream, Work work) {
  if (*lasting_error()) return *lasting_error();
  if (stream && stream->capture) {
    append(stream->capture, work);
    return CUDA_SUCCESS;
  }
  CUresult status = CUDA_SUCCESS;
  int card = stream ? stream->card : current_card();
  if (work.method) status = request(0, "%s %d %s", work.method, card, work.arguments);
  for (size_t i = 0; work.child && i < work.child->count && !status; i++)
    status = submit(stream, *work.child->nodes[i]);
  if (status != CUDA_ERROR_ILLEGAL_ADDRESS) return status;
  *lasting_error() = status;  // On a card, the call would have returned before the fault.
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, CUgraphNodeType type, const char* method, char* arguments) {
  return submit(stream, (Work){type, method, arguments});
}

// The kinds of work.

static Work launch(const CUDA_KERNEL_NODE_PARAMS* p) {
  char* arguments;
  size_t size;
  FILE* text = open_memstream(&arguments, &size);
  fprintf(text, "%ld %u %u %u %u %u %u %u", p->func->handle, p->gridDimX, p->gridDimY, p->gridDimZ,
          p->blockDimX, p->blockDimY, p->blockDimZ, p->sharedMemBytes);
  for (int i = 0; i < p->func->parameters; i++)
    fprintf(text, " %llu", *(CUdeviceptr*)p->kernelParams[i]);
  fclose(text);
  return (Work){CU_GRAPH_NODE_TYPE_KERNEL, "launch", arguments};
}

static Work copy(CUdeviceptr target, CUdeviceptr source, size_t size) {
  char* arguments = formatted("%llu %llu %zu", target, source, size);
  return (Work){CU_GRAPH_NODE_TYPE_MEMCPY, "copy", arguments};
}

static Work fill(CUdeviceptr target, unsigned value, unsigned width, size_t count) {
  char* arguments = formatted("%llu %u %u %zu", target, value, width, count);
  return (Work){CU_GRAPH_NODE_TYPE_MEMSET, "fill", arguments};
}

static Work copy_node(const CUDA_MEMCPY3D* p) {
  return copy(p->dstDevice, p->srcDevice, p->WidthInBytes);
}

static Work fill_node(const CUDA_MEMSET_NODE_PARAMS* p) {
  return fill(p->dst, p->value, p->elementSize, p->width);
}

static Work nested(CUgraph graph) { return (Work){CU_GRAPH_NODE_TYPE_GRAPH, .child = graph}; }

// The newer structs begin as the older ones do.
static Work any_node(const CUgraphNodeParams* p) {
  switch (p->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL: return launch((const void*)&p->kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY: return copy_node(&p->memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET: return fill_node((const void*)&p->memset);
    case CU_GRAPH_NODE_TYPE_GRAPH: return nested(p->graph.graph);
    case CU_GRAPH_NODE_TYPE_EMPTY: return (Work){p->type};
    default: return (Work){p->type, "unknown_node", ""};
  }
}

// Streams.

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = calloc(1, sizeof **stream);
  return cuCtxGetDevice(&(*stream)->card);
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamSynchronize(CUstream stream) { return *lasting_error(); }
CUresult cuStreamQuery(CUstream stream) { return *lasting_error(); }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  if (stream && stream->card != current_card()) return CUDA_ERROR_INVALID_HANDLE;
  return submit(stream, launch(&(CUDA_KERNEL_NODE_PARAMS){function, grid_x, grid_y, grid_z, block_x,
                                                          block_y, block_z, shared_bytes,
                                                          parameters}));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, parameters, extra);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  if (!*lasting_error()) function(data);
  return *lasting_error();
}

CUresult cuLaunchHostFunc_v2(CUstream stream, CUhostFn function, void* data, unsigned mode) {
  return cuLaunchHostFunc(stream, function, data);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t size) {
  if (!*lasting_error()) memcpy((void*)target, source, size);
  return *lasting_error();
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t size) {
  return cuMemcpyHtoD((CUdeviceptr)target, (void*)source, size);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
  return cuMemcpyHtoD(target, source, size);
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
  return cuMemcpyDtoH(target, source, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  return submit(stream, copy(target, source, size));
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from,
                           size_t size, CUstream stream) {
  return cuMemcpyDtoDAsync(target, source, size, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  return submit(stream, fill(target, value, 1, count));
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
  return submit(stream, fill(target, value, 4, count));
}

// Events, which have always happened.

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  *event = malloc(1);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) { return *lasting_error(); }
CUresult cuEventSynchronize(CUevent event) { return *lasting_error(); }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  *milliseconds = 1;
  return CUDA_SUCCESS;
}

// Graphs. XLA instantiates each only once, so the executable graph can be the graph itself.

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  *graph = calloc(1, sizeof **graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  *executable = (CUgraphExec)graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return submit(stream, (Work){CU_GRAPH_NODE_TYPE_GRAPH, "graph", "", (CUgraph)executable});
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode* after,
                                     const CUgraphEdgeData* edges, size_t count,
                                     CUstreamCaptureMode mode) {
  stream->capture = graph;
  captures++;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = stream->capture;
  stream->capture = 0;
  captures--;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = stream && stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : 0;
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = node->type;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  if (!nodes || *count > graph->count) *count = graph->count;
  if (nodes) memcpy(nodes, graph->nodes, *count * sizeof *nodes);
  return CUDA_SUCCESS;
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = graph->count > 0;
  if (nodes && *count) *nodes = *graph->nodes;
  return CUDA_SUCCESS;
}

// Defines the calls that add a kind of node and that change one. `work` describes it.
#define NODE(kind, work, ...)                                                                 \
  CUresult cuGraphAdd##kind##Node(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, \
                                  size_t count, __VA_ARGS__) {                                \
    *node = append(graph, work);                                                              \
    return CUDA_SUCCESS;                                                                      \
  }                                                                                           \
  CUresult cuGraphExec##kind##NodeSetParams(CUgraphExec graph, CUgraphNode node,              \
                                            __VA_ARGS__) {                                    \
    *node = work;                                                                             \
    return CUDA_SUCCESS;                                                                      \
  }

NODE(Kernel, launch(p), const CUDA_KERNEL_NODE_PARAMS* p)
NODE(Memcpy, copy_node(p), const CUDA_MEMCPY3D* p, CUcontext context)
NODE(Memset, fill_node(p), const CUDA_MEMSET_NODE_PARAMS* p, CUcontext context)
NODE(ChildGraph, nested(child), CUgraph child)

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                             size_t count) {
  *node = append(graph, (Work){CU_GRAPH_NODE_TYPE_EMPTY});
  return CUDA_SUCCESS;
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                        const CUgraphEdgeData* edges, size_t count, CUgraphNodeParams* p) {
  *node = append(graph, any_node(p));
  return CUDA_SUCCESS;
}

CUresult cuGraphExecNodeSetParams(CUgraphExec graph, CUgraphNode node, CUgraphNodeParams* p) {
  *node = any_node(p);
  return CUDA_SUCCESS;
}
