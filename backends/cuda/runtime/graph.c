// A plan's steps as one CUDA graph, whose nodes are patched when a step's Args change.
#include <stdlib.h>

#include "backends/cuda/kernel.h"
#include "base/array.h"

enum { MAX_SUBGRAPHS = 4 };

typedef ARRAY(CUgraphNode) Nodes;

// To patch an opaque kernel, it is recorded alone with its new Args. A few such recordings are kept, since inputs tend
// to come back to the same addresses.
typedef struct {
    CacheKey args;
    CUgraph recording;
} Subgraph;

typedef struct {
    int first_node, node_count;
    void *counters;
    Subgraph subgraphs[MAX_SUBGRAPHS];
    int next_subgraph;
} Leaf;

struct Graph {
    Gpu *gpu;
    CUgraph recording;
    CUgraphExec executable;
    Nodes nodes;
    ARRAY(Leaf) leaves;
    void *counters;
    int counter_count, step_count;
    int first_leaf[]; // of each step
};

static bk_error *list_nodes(CUgraph recording, Nodes *nodes) {
    size_t count = 0;
    TRY(DRIVER(cuGraphGetNodes, recording, NULL, &count));
    if (!ARRAY_RESERVE(nodes, (int)count))
        return out_of_memory();
    nodes->count = (int)count;
    return count ? DRIVER(cuGraphGetNodes, recording, nodes->items, &count) : NULL;
}

static bool append_nodes(Nodes *to, const CUgraphNode *nodes, int count) {
    for (int i = 0; i < count; i++) {
        int at = 0;
        while (at < to->count && to->items[at] != nodes[i])
            at++;
        if (at == to->count && !ARRAY_PUSH(to, nodes[i]))
            return false;
    }
    return true;
}

// cuDNN's own side streams join a recording until it ends, so no other thread may use cuDNN meanwhile.
static bk_error *begin_recording(Gpu *gpu) {
    pthread_mutex_lock(&gpu->cudnn_lock);
    bk_error *error = DRIVER(cuStreamBeginCapture, gpu->recorder, CU_STREAM_CAPTURE_MODE_RELAXED);
    if (error)
        pthread_mutex_unlock(&gpu->cudnn_lock);
    return error;
}

// Passes on `error`, which is what the recording met.
static bk_error *end_recording(Gpu *gpu, bk_error *error, CUgraph *recording) {
    const CUresult result = nv.cuStreamEndCapture(gpu->recorder, recording);
    pthread_mutex_unlock(&gpu->cudnn_lock);
    return error ? error : driver_error(result, "recording a graph");
}

// ---- Recording ----

typedef struct {
    Graph *graph;
    Nodes before, *ends; // what the next leaf follows, and the last nodes of the step so far
    char *counters;
} Recorder;

static bk_error *ready_leaf(void *user, const Kernel *leaf, const Launch *launch, bool joins) {
    (void)launch, (void)joins;
    if (!is_generated(leaf))
        return NULL;
    ((Graph *)user)->counter_count += generated_counter_count(leaf);
    return generated_ready(leaf);
}

static bk_error *follow(Gpu *gpu, const Nodes *nodes) {
    return DRIVER(cuStreamUpdateCaptureDependencies_v2, gpu->recorder, nodes->items, NULL, (size_t)nodes->count,
                  CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

static bool are_kernels(const Nodes *nodes) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_KERNEL;
    for (int i = 0; i < nodes->count; i++)
        if (nv.cuGraphNodeGetType(nodes->items[i], &type) != CUDA_SUCCESS || type != CU_GRAPH_NODE_TYPE_KERNEL)
            return false;
    return nodes->count > 0;
}

static bk_error *record_leaf(void *user, const Kernel *kernel, const Launch *launch, bool joins) {
    Recorder *recorder = user;
    Graph *graph = recorder->graph;
    if (!joins) {
        const Nodes spare = recorder->before;
        recorder->before = *recorder->ends;
        *recorder->ends = (Nodes){spare.items, 0, spare.capacity};
    }
    TRY(follow(graph->gpu, &recorder->before));
    Leaf leaf = {.first_node = graph->nodes.count, .counters = recorder->counters};
    if (is_generated(kernel)) {
        TRY(generated_launch(kernel, launch, leaf.counters, are_kernels(&recorder->before)));
        recorder->counters += sizeof(unsigned) * (size_t)generated_counter_count(kernel);
    } else {
        TRY(kernel->run(kernel, launch));
    }

    CUstreamCaptureStatus status;
    CUgraph recording;
    const CUgraphNode *ends;
    const CUgraphEdgeData *edges;
    size_t end_count = 0;
    TRY(DRIVER(cuStreamGetCaptureInfo_v3, graph->gpu->recorder, &status, NULL, &recording, &ends, &edges, &end_count));
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return fail(BK_ERROR_CAPTURE, "the kernel \"%s\" cannot be recorded in a CUDA graph", kernel->algorithm);
    bool stored = append_nodes(recorder->ends, ends, (int)end_count);
    if (is_generated(kernel)) {
        stored = stored && ARRAY_PUSH(&graph->nodes, ends[0]);
    } else {
        Nodes all = {0};
        bk_error *error = list_nodes(recording, &all);
        int known = 0; // the driver tends to list nodes as they were made, which spares a search for each old one
        while (known < MIN(all.count, graph->nodes.count) && all.items[known] == graph->nodes.items[known])
            known++;
        stored = stored && append_nodes(&graph->nodes, all.items + known, all.count - known);
        free(all.items);
        TRY(error);
    }
    leaf.node_count = graph->nodes.count - leaf.first_node;
    return stored && ARRAY_PUSH(&graph->leaves, leaf) ? NULL : out_of_memory();
}

// Row i of `ancestors` becomes the steps that step i follows, however indirectly. Edges that others imply are left out.
static bool add_needed_edges(const GraphStep *steps, int i, uint64_t *ancestors, size_t row_words, Nodes *ends) {
    uint64_t *row = ancestors + (size_t)i * row_words;
    for (int a = 0; a < steps[i].after_count; a++)
        for (size_t w = 0; w < row_words; w++)
            row[w] |= ancestors[(size_t)steps[i].after[a] * row_words + w];
    for (int a = 0; a < steps[i].after_count; a++) {
        const int before = steps[i].after[a];
        if (!(row[before / 64] >> before % 64 & 1) && !append_nodes(&ends[i], ends[before].items, ends[before].count))
            return false;
        row[before / 64] |= 1ULL << before % 64;
    }
    return true;
}

static bk_error *record_steps(Recorder *recorder, const GraphStep *steps, Nodes *ends, uint64_t *ancestors) {
    Graph *graph = recorder->graph;
    for (int i = 0; i < graph->step_count; i++) {
        if (!add_needed_edges(steps, i, ancestors, (size_t)divide_up(graph->step_count, 64), ends))
            return out_of_memory();
        graph->first_leaf[i] = graph->leaves.count;
        recorder->ends = &ends[i];
        Launch launch = steps[i].launch;
        launch.stream = graph->gpu->recorder;
        TRY(visit_leaves(steps[i].kernel, &launch, record_leaf, recorder));
    }
    return follow(graph->gpu, &graph->nodes); // a recording must end with every branch joined
}

static void forget_recording(Graph *graph) {
    for (int i = 0; i < graph->leaves.count; i++)
        for (int v = 0; v < MAX_SUBGRAPHS; v++)
            if (graph->leaves.items[i].subgraphs[v].recording)
                nv.cuGraphDestroy(graph->leaves.items[i].subgraphs[v].recording);
    if (graph->executable)
        nv.cuGraphExecDestroy(graph->executable);
    if (graph->recording)
        nv.cuGraphDestroy(graph->recording);
    graph->executable = NULL;
    graph->recording = NULL;
    graph->nodes.count = graph->leaves.count = 0;
}

static bk_error *record(Graph *graph, const GraphStep *steps) {
    LOCKED(&graph->gpu->record_lock);
    forget_recording(graph);
    const size_t count = (size_t)graph->step_count + 1;
    Nodes *ends = calloc(count, sizeof *ends);
    uint64_t *ancestors = calloc(count * (count / 64 + 1), sizeof *ancestors);
    Recorder recorder = {.graph = graph, .counters = graph->counters};
    bk_error *error = ends && ancestors ? begin_recording(graph->gpu) : out_of_memory();
    if (!error)
        error = end_recording(graph->gpu, record_steps(&recorder, steps, ends, ancestors), &graph->recording);
    for (size_t i = 0; ends && i < count; i++)
        free(ends[i].items);
    free(ends);
    free(ancestors);
    free(recorder.before.items);
    return error ? error : DRIVER(cuGraphInstantiateWithFlags, &graph->executable, graph->recording, 0);
}

static bk_error *build(Graph *graph, const GraphStep *steps) {
    for (int i = 0; i < graph->step_count; i++)
        TRY(visit_leaves(steps[i].kernel, &steps[i].launch, ready_leaf, graph));
    const size_t bytes = sizeof(unsigned) * (size_t)MAX(graph->counter_count, 1);
    TRY(scratch_allocate(graph->gpu, bytes, &graph->counters));
    TRY(DRIVER(cuMemsetD8Async, (CUdeviceptr)graph->counters, 0, bytes, graph->gpu->queue));
    return record(graph, steps);
}

bk_error *gpu_graph_new(Device *device, const GraphStep *steps, int count, Graph **graph) {
    ON_GPU((Gpu *)device);
    Graph *made = calloc(1, sizeof *made + (size_t)count * sizeof *made->first_leaf);
    if (!made)
        return out_of_memory();
    made->gpu = (Gpu *)device;
    made->step_count = count;
    bk_error *error = build(made, steps);
    if (error)
        gpu_graph_free(made);
    else
        *graph = made;
    return error;
}

Gpu *gpu_of_graph(const Graph *graph) { return graph->gpu; }

void gpu_graph_free(Graph *graph) {
    if (!graph)
        return;
    ON_GPU(graph->gpu);
    forget_recording(graph);
    scratch_free(graph->gpu, graph->counters);
    free(graph->nodes.items);
    free(graph->leaves.items);
    free(graph);
}

// ---- Patching ----

typedef struct {
    Graph *graph;
    Leaf *leaf;
    CacheKey args;
} Patcher;

static bk_error *copy_node(const Graph *graph, CUgraphNode to, CUgraphNode from) {
    CUgraphNodeType type;
    TRY(DRIVER(cuGraphNodeGetType, from, &type));
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) {
        CUDA_KERNEL_NODE_PARAMS old, fresh;
        TRY(DRIVER(cuGraphKernelNodeGetParams, to, &old));
        TRY(DRIVER(cuGraphKernelNodeGetParams, from, &fresh));
        if (old.func == fresh.func && old.kern == fresh.kern)
            return DRIVER(cuGraphExecKernelNodeSetParams, graph->executable, to, &fresh);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
        CUDA_MEMSET_NODE_PARAMS fresh;
        TRY(DRIVER(cuGraphMemsetNodeGetParams, from, &fresh));
        return DRIVER(cuGraphExecMemsetNodeSetParams, graph->executable, to, &fresh, graph->gpu->context);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
        CUDA_MEMCPY3D fresh;
        TRY(DRIVER(cuGraphMemcpyNodeGetParams, from, &fresh));
        return DRIVER(cuGraphExecMemcpyNodeSetParams, graph->executable, to, &fresh, graph->gpu->context);
    }
    return fail(BK_ERROR_CAPTURE, "a node cannot be patched");
}

static bk_error *find_variant(Patcher *patcher, const Kernel *kernel, const Launch *launch, CUgraph *recording) {
    Gpu *gpu = patcher->graph->gpu;
    Leaf *leaf = patcher->leaf;
    for (int v = 0; v < MAX_SUBGRAPHS; v++)
        if (memcmp(&leaf->subgraphs[v].args, &patcher->args, sizeof patcher->args) == 0 &&
            (*recording = leaf->subgraphs[v].recording))
            return NULL;
    Subgraph *subgraph = &leaf->subgraphs[leaf->next_subgraph];
    leaf->next_subgraph = (leaf->next_subgraph + 1) % MAX_SUBGRAPHS;
    if (subgraph->recording)
        nv.cuGraphDestroy(subgraph->recording);
    *subgraph = (Subgraph){.args = patcher->args};
    LOCKED(&gpu->record_lock);
    TRY(begin_recording(gpu));
    TRY(end_recording(gpu, kernel->run(kernel, launch), &subgraph->recording));
    *recording = subgraph->recording;
    return NULL;
}

static bk_error *patch_opaque(Patcher *patcher, const Kernel *kernel, const Launch *launch) {
    const Leaf *leaf = patcher->leaf;
    CUgraph recording = NULL;
    TRY(find_variant(patcher, kernel, launch, &recording));
    Nodes fresh = {0};
    bk_error *error = list_nodes(recording, &fresh);
    if (!error && fresh.count != leaf->node_count)
        error = fail(BK_ERROR_CAPTURE, "a kernel's nodes have changed");
    for (int i = 0; i < fresh.count && !error; i++)
        error = copy_node(patcher->graph, patcher->graph->nodes.items[leaf->first_node + i], fresh.items[i]);
    free(fresh.items);
    return error;
}

static bk_error *patch_leaf(void *user, const Kernel *kernel, const Launch *launch, bool joins) {
    (void)joins;
    Patcher *patcher = user;
    const Graph *graph = patcher->graph;
    TRY(is_generated(kernel) ? generated_patch(kernel, launch, patcher->leaf->counters, graph->executable,
                                               graph->nodes.items[patcher->leaf->first_node])
                             : patch_opaque(patcher, kernel, launch));
    patcher->leaf++;
    return NULL;
}

static bk_error *patch_step(Graph *graph, const GraphStep *step, int first_leaf) {
    Patcher patcher = {graph, &graph->leaves.items[first_leaf], cache_key((uintptr_t)step->launch.workspace)};
    cache_key_add(&patcher.args, step->launch.args, (size_t)step->arg_count * sizeof(Arg));
    Launch launch = step->launch;
    launch.stream = graph->gpu->recorder;
    return visit_leaves(step->kernel, &launch, patch_leaf, &patcher);
}

bk_error *gpu_graph_launch(Graph *graph, const GraphStep *steps, const int *changed, int changed_count) {
    ON_GPU(graph->gpu);
    bool current = graph->executable;
    for (int i = 0; i < changed_count && current; i++) {
        bk_error *error = patch_step(graph, &steps[changed[i]], graph->first_leaf[changed[i]]);
        current = !error;
        release(error);
    }
    if (!current) // recording afresh can do whatever patching cannot
        TRY(record(graph, steps));
    return DRIVER(cuGraphLaunch, graph->executable, graph->gpu->queue);
}
