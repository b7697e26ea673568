// The stand-in driver's graphs. A launch queues the nodes in the order of their edges.
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { NODES = 128, MEMORY_NODE = 10, OPERATIONS_NODE = 12, INVALID = 1, NOT_SUPPORTED = 801 };

struct node {
    int type, index;
    intptr_t length_us;
    struct memory_operation operations[3];
    bool follows[NODES];
};

struct graph {
    struct node nodes[NODES];
    size_t count;
};

cuLaunchGridAsync_type cuLaunchGridAsync;
cuStreamBatchMemOp_v2_type cuStreamBatchMemOp_v2;

CUresult cuGraphCreate(struct graph **graph, uint) { return !(*graph = calloc(1, sizeof **graph)); }
CUresult cuGraphDestroy(struct graph *graph) { return free(graph), SUCCESS; }
CUresult cuGraphExecDestroy(struct graph *exec) { return free(exec), SUCCESS; }

CUresult cuGraphInstantiateWithFlags(struct graph **exec, struct graph *graph, handle) {
    return cuGraphCreate(exec, 0) || !memcpy(*exec, graph, sizeof *graph);
}

CUresult cuGraphClone(struct graph **copy, struct graph *graph) {
    for (size_t i = 0; i < graph->count; i++)
        if (graph->nodes[i].type == MEMORY_NODE) return NOT_SUPPORTED;
    return cuGraphInstantiateWithFlags(copy, graph, 0);
}

// How each of the calls that add a node begins.
#define ADDING struct node **made, struct graph *graph, struct node **earlier, uint count

static CUresult add(ADDING, struct node node) {
    for (uint i = 0; i < count; i++) node.follows[earlier[i]->index] = true;
    node.index = graph->count++;
    *(*made = &graph->nodes[node.index]) = node;
    return SUCCESS;
}

CUresult cuGraphAddKernelNode(ADDING, intptr_t length_us) {
    return add(made, graph, earlier, count, (struct node){KERNEL_NODE, .length_us = length_us});
}

CUresult cuGraphAddMemAllocNode(ADDING) {
    return add(made, graph, earlier, count, (struct node){.type = MEMORY_NODE});
}

CUresult cuGraphAddBatchMemOpNode(ADDING, const struct operations_node *parameters) {
    struct node node = {.type = OPERATIONS_NODE};
    memcpy(node.operations, parameters->operations, sizeof node.operations);
    return add(made, graph, earlier, count, node);
}

CUresult cuGraphGetNodes(struct graph *graph, struct node **nodes, size_t *count) {
    for (size_t i = 0; nodes && i < graph->count; i++) nodes[i] = &graph->nodes[i];
    return *count = graph->count, SUCCESS;
}

CUresult cuGraphNodeGetType(struct node *node, int *type) { return *type = node->type, SUCCESS; }

CUresult cuGraphNodeGetDependencies(struct node *node, struct node **earlier, size_t *count) {
    *count = 0;
    for (int i = 0; i < NODES; i++)
        if (node->follows[i]) earlier[(*count)++] = node - node->index + i;
    return SUCCESS;
}

CUresult cuGraphAddDependencies(struct graph *, struct node **from, struct node **to, size_t) {
    return (*to)->follows[(*from)->index] = true, SUCCESS;
}

CUresult cuGraphRemoveDependencies(struct graph *, struct node **from, struct node **to, size_t) {
    return (*to)->follows[(*from)->index] = false, SUCCESS;
}

// Both set the length of every kernel. The second stands for a call that a later driver adds.
CUresult cuGraphExecKernelNodeSetParams_v2(struct graph *exec, void *, intptr_t length_us) {
    for (size_t i = 0; i < exec->count; i++) exec->nodes[i].length_us = length_us;
    return SUCCESS;
}

CUresult cuGraphExecNovelty(struct graph *exec, void *node, intptr_t length_us) {
    return cuGraphExecKernelNodeSetParams_v2(exec, node, length_us);
}

// The tests' graphs are chains, and a twin must be one too.
CUresult cuGraphLaunch(struct graph *exec, void *stream) {
    bool after[NODES] = {0};
    for (size_t ran = 0; ran < exec->count; ran++) {
        struct node *node = exec->nodes;
        while (memcmp(node->follows, after, sizeof after))
            if (++node == exec->nodes + exec->count) return INVALID;
        if (node->type == OPERATIONS_NODE) cuStreamBatchMemOp_v2(stream, 3, node->operations, 0);
        if (node->type == KERNEL_NODE) cuLaunchGridAsync((void *)node->length_us, 0, 0, stream);
        memset(after, 0, sizeof after);
        after[node->index] = true;
    }
    return SUCCESS;
}

CUresult cuGraphLaunch_ptsz(struct graph *exec, void *stream) {
    return cuGraphLaunch(exec, stream ?: PER_THREAD_STREAM);
}
