// A compiled function whose results need gradients is one node, with a backward part of its own.
#include "core/autograd/node.h"
#include "core/launch/submit.h"
#include "core/plan/variant.h"
#include "core/tensor/views.h"

static void push_sighting(Scope *scope, Capture *capture, bool is_seed, Tensor *tensor) {
    const Sighting sighting = capture_sight(scope, capture, tensor);
    Variant *variant = capture->variant;
    scope_check_memory(scope,
                       is_seed ? ARRAY_PUSH(&variant->seeds, sighting) : ARRAY_PUSH(&variant->source_grads, sighting));
    if (is_seed && sighting.value >= 0)
        capture->trace.values.items[sighting.value].role = ROLE_SEED;
}

// The witnesses that the nodes, or the roots themselves, lead to.
static Tensors find_sources(Scope *scope, Capture *capture, const Nodes *nodes, Tensors roots) {
    Variant *variant = capture->variant;
    Tensor **leaves = scope_allocate(scope, (size_t)variant->witnesses.count, sizeof(Tensor *));
    bool *listed = scope_allocate(scope, (size_t)variant->witnesses.count, sizeof(bool));
    for (int i = -1; i < nodes->count && !scope->error; i++)
        for (int j = 0; j < (i < 0 ? roots.count : nodes->items[i]->input_count) && !scope->error; j++) {
            Tensor *leaf = i < 0 ? roots.items[j] : nodes->items[i]->edges[j].leaf;
            const int witness = leaf && leaf->requires_grad ? table_find(&capture->witnesses, leaf) : -1;
            if (witness < 0 || listed[witness])
                continue;
            listed[witness] = true;
            leaves[variant->sources.count] = leaf;
            scope_check_memory(scope, ARRAY_PUSH(&variant->sources, witness));
        }
    return (Tensors){leaves, variant->sources.count};
}

static void record_gradients(Scope *scope, Capture *capture, Tensors roots, Tensor *const *seeds, Tensors sources) {
    Tensor **grads = scope_allocate(scope, (size_t)sources.count, sizeof(Tensor *));
    if (!grads)
        return;
    const int64_t mode = mode_swap(scope, BK_MODE_GRAD, 0);
    gradients(scope, roots, seeds, sources, BK_ALLOW_UNUSED, grads);
    for (int i = 0; i < sources.count && !scope->error; i++) {
        const bool is_older =
            grads[i] && capture_sight(scope, capture, grads[i]).value < capture->variant->forward_values;
        push_sighting(scope, capture, false, is_older ? clone_tensor(scope, grads[i]) : grads[i]);
    }
    mode_swap(scope, BK_MODE_GRAD, mode);
    // A step that has run its own backward pass may still return its loss. Only a second pass is an error.
    if (scope->error && scope->error->code == BK_ERROR_AUTOGRAD) {
        capture->variant->no_backward = scope->error;
        scope->error = NULL;
    }
}

void record_backward(Scope *scope, Capture *capture, Tensors results) {
    Tensor **roots = scope_allocate(scope, 2 * (size_t)results.count, sizeof(Tensor *));
    Node **heads = scope_allocate(scope, (size_t)results.count, sizeof(Node *));
    if (scope->error)
        return;
    Tensor **seeds = roots + results.count;
    int count = 0;
    capture->trace.boundary = capture->trace.steps.count;
    for (int i = 0; i < results.count; i++) {
        Tensor *result = results.items[i], *seed = NULL;
        if (needs_grad(result) && scope->context->modes[BK_MODE_GRAD]) {
            heads[count] = edge_of(scope, result).node;
            roots[count] = result;
            seeds[count++] = seed = tensor_new_like(scope, result, result->dtype);
        }
        push_sighting(scope, capture, true, seed);
    }
    Nodes nodes = nodes_behind(scope, heads, count, 0);
    const Tensors sources = find_sources(scope, capture, &nodes, (Tensors){roots, count});
    if (sources.count)
        record_gradients(scope, capture, (Tensors){roots, count}, seeds, sources);
    for (int i = 0; i < nodes.count && !scope->error; i++)
        if (nodes.items[i]->sequence >= capture->first_node)
            node_spend(nodes.items[i]);
    free(nodes.items);
}

// The node saves the block of saved values, and then two tensors for each of the variant's held values: one that shows
// its version, unless it is derived, and one that holds its buffer.
typedef struct {
    Plan *plan;
    Variant *variant;
    char **addresses; // of the held values, after the keys
    int64_t keys[];
} Replayed;

static void free_replayed(void *payload) {
    const Replayed *replayed = payload;
    release(replayed->variant);
    release(replayed->plan);
}

static Tensor *laid_out_seed(Scope *scope, const Sighting *seed, Layout layout, Tensor *dy) {
    if (dy && covers_storage(dy) && !storage_is_pinned(dy->storage) &&
        layout_equals(dy->storage->buffer->layout, layout))
        return dy;
    Tensor *copy = tensor_new_laid_out(scope, &seed->spec, layout);
    assign(scope, copy, dy ? dy : number(scope, 0));
    return copy;
}

static void run_backward(Scope *scope, const Backward *step) {
    const Replayed *replayed = step->payload;
    Variant *variant = replayed->variant;
    for (int i = 0; i < variant->seeds.count && !scope->error; i++) {
        const Sighting *seed = &variant->seeds.items[i];
        if (seed->value < 0)
            continue;
        Tensor *dy = laid_out_seed(scope, seed, variant->executable.values.items[seed->value].layout, step->dy[i]);
        const Buffer *buffer = scope->error ? NULL : scope_own(scope, storage_buffer(dy->storage));
        variant->cells[seed->value].storage = dy->storage;
        variant->addresses[seed->value] = buffer ? buffer->data : NULL;
    }
    for (int i = 0; i < variant->held.count; i++)
        variant->addresses[variant->held.items[i]] = replayed->addresses[i];
    if (!scope->error)
        variant_place_temporaries(scope, replayed->plan, variant,
                                  step->saved[0] ? step->saved[0]->storage->buffer : NULL);
    variant_make_results(scope, variant, true);
    for (int i = 0; i < variant->source_grads.count; i++)
        step->grads[i] = variant_show(scope, variant, &variant->source_grads.items[i]);
    if (!scope->error)
        scope_check(scope, executable_run(&variant->executable, PART_BACKWARD, variant->addresses, replayed->keys));
    count_flops(scope->context, variant->executable.flops[PART_BACKWARD]);
}

static void replay_rule(Scope *scope, const Backward *step) {
    const Replayed *replayed = step->payload;
    if (!scope_check(scope, retain(replayed->variant->no_backward)) ||
        !REQUIRE(scope, !scope->context->modes[BK_MODE_GRAD], BK_ERROR_UNSUPPORTED,
                 "create_graph=True cannot pass it. Compile the whole step, with its call of grad(), instead"))
        return;
    plan_lock(replayed->plan);
    run_backward(scope, step);
    mutex_unlock(&replayed->plan->mutex);
}

static Tensor *holder_of(Scope *scope, Buffer *buffer) {
    return tensor_on_buffer(scope, &(Spec){BK_U8, 1, {(int64_t)buffer->bytes}, buffer->device}, buffer);
}

static void save_held(Scope *scope, Node *node, int slot, const Cell *cell) {
    Buffer *buffer = cell->storage ? scope_own(scope, storage_buffer(cell->storage)) : cell->buffer;
    if (!buffer)
        return;
    if (cell->storage) {
        Tensor whole = {.dtype = cell->dtype,
                        .rank = 1,
                        .shape = {cell->storage->count},
                        .strides = {1},
                        .device = buffer->device,
                        .storage = cell->storage};
        node_save(scope, node, slot, &whole);
    }
    node_save(scope, node, slot + 1, holder_of(scope, buffer));
}

Node *note_replay(Scope *scope, Plan *plan, Variant *variant, Buffer *saved, Tensor **outputs) {
    const int source_count = variant->sources.count, held_count = variant->held.count;
    Tensor **sources = scope_allocate(scope, (size_t)source_count + (size_t)variant->results.count, sizeof(Tensor *));
    if (!sources)
        return NULL;
    Tensor **differentiable = sources + source_count;
    for (int i = 0; i < source_count; i++)
        sources[i] = variant->found[variant->sources.items[i]];
    for (int i = 0; i < variant->results.count; i++)
        differentiable[i] = variant->seeds.items[i].exists ? outputs[i] : NULL;
    const size_t bytes =
        sizeof(Replayed) + (size_t)variant->draws * sizeof(int64_t) + (size_t)held_count * sizeof(char *);
    Node *node = node_new(scope, "a compiled function", replay_rule, (Tensors){sources, source_count},
                          variant->results.count, 1 + 2 * held_count, bytes);
    if (!node)
        return NULL;
    Replayed *replayed = node->payload;
    *replayed = (Replayed){retain(plan), retain(variant), (char **)(replayed->keys + variant->draws)};
    node->free_payload = free_replayed;
    node_attach(node, differentiable);
    node_save(scope, node, 0, saved ? holder_of(scope, saved) : NULL);
    for (int i = 0; i < held_count && !scope->error; i++) {
        save_held(scope, node, 1 + 2 * i, &variant->cells[variant->held.items[i]]);
        replayed->addresses[i] = variant->addresses[variant->held.items[i]];
    }
    return scope->error ? NULL : node;
}

void stamp_replay(Node *node) {
    Replayed *replayed = node->payload;
    memcpy(replayed->keys, replayed->variant->keys, (size_t)replayed->variant->draws * sizeof(int64_t));
    for (Saved *saved = node->saved; saved < node->saved + node->saved_count; saved++)
        if (saved->value)
            saved->version = saved->value->storage->version;
}
