// The backward walk.
#include "core/autograd/formulas.h"
#include "core/autograd/hooks.h"
#include "core/autograd/slices.h"
#include "core/autograd/views.h"

// The gradient that is gathering for a leaf, or for one output of a node.
typedef struct {
    Tensor *sum;            // a reference of its own
    SliceGradients *slices; // null, or those of its slices that are not in the sum yet
    bool asked;             // gradients() returns it
    Tensor *leaf;
    int awaited;    // edges to the leaf that are yet to be passed
    Tensor *target; // where the sum is to be stored
    bool stored;
} Gather;

typedef struct {
    Gather *outputs;
    bool runs, needed; // its rule runs; it runs or an output is asked for
} Visit;

typedef struct {
    Nodes nodes; // newest first
    Visit *visits;
    Gather *leaves; // by address
    int leaf_count;
    bool accumulates;       // into the leaves' slots
    Tensor *const *targets; // one for each source, or null
    ARRAY(GradHook *) hooks;
} Walk;

static Visit *visit_of(const Walk *walk, const Node *node) {
    for (int low = 0, high = walk->nodes.count; low < high;) {
        const int middle = (low + high) / 2;
        if (walk->nodes.items[middle] == node)
            return &walk->visits[middle];
        if (walk->nodes.items[middle]->sequence > node->sequence)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

static int compare_leaves(const void *a, const void *b) {
    const uintptr_t left = (uintptr_t)((const Gather *)a)->leaf, right = (uintptr_t)((const Gather *)b)->leaf;
    return (left > right) - (left < right);
}

// Null if the walk does not come there.
static Gather *gather_of(const Walk *walk, Edge edge) {
    if (edge.leaf)
        return bsearch(&(Gather){.leaf = edge.leaf}, walk->leaves, (size_t)walk->leaf_count, sizeof(Gather),
                       compare_leaves);
    const Visit *visit = edge.node ? visit_of(walk, edge.node) : NULL;
    return visit ? &visit->outputs[edge.output] : NULL;
}

static bool is_wanted(const Walk *walk, Edge edge) {
    if (edge.leaf)
        return walk->accumulates ? edge.leaf->requires_grad : gather_of(walk, edge)->asked;
    return edge.node && visit_of(walk, edge.node)->needed;
}

static void list_leaves(Scope *scope, Walk *walk, const Edge *roots, int root_count) {
    size_t count = (size_t)root_count;
    for (int i = 0; i < walk->nodes.count; i++)
        count += (size_t)walk->nodes.items[i]->input_count;
    Gather *leaves = walk->leaves = scope_allocate(scope, count, sizeof(Gather));
    if (!leaves)
        return;
    count = 0;
    for (int i = -1; i < walk->nodes.count; i++) {
        const Edge *edges = i < 0 ? roots : walk->nodes.items[i]->edges;
        for (int j = 0; j < (i < 0 ? root_count : walk->nodes.items[i]->input_count); j++)
            if (edges[j].leaf)
                leaves[count++].leaf = edges[j].leaf;
    }
    qsort(leaves, count, sizeof *leaves, compare_leaves);
    for (size_t i = 0; i < count; i++) {
        if (!walk->leaf_count || leaves[walk->leaf_count - 1].leaf != leaves[i].leaf)
            leaves[walk->leaf_count++].leaf = leaves[i].leaf;
        leaves[walk->leaf_count - 1].awaited++;
    }
}

static void check_node(Scope *scope, const Node *node) {
    if (scope->context->observer && node->sequence < scope->context->observer->first_node)
        capture_permits(scope, "differentiates a call that was made outside it");
    REQUIRE(scope, !node->spent, BK_ERROR_AUTOGRAD,
            "backward passes %s a second time, but the first freed its saved tensors. Use retain_graph=True",
            node->name);
    for (int i = 0; i < node->saved_count; i++) {
        const Tensor *value = node->saved[i].value;
        if (value && value->storage)
            REQUIRE(scope, value->storage->version == node->saved[i].version, BK_ERROR_AUTOGRAD,
                    "a tensor of shape %s that the gradient of %s needs has been modified by an in-place operation "
                    "(inplace change). Change a clone of it instead",
                    SHAPE_TEXT(value), node->name);
    }
}

// Everything that can be refused is refused here, before any gradient is written.
static void plan_walk(Scope *scope, Walk *walk, const Edge *roots, int root_count, Tensors sources) {
    Node **nodes = scope_allocate(scope, (size_t)root_count, sizeof(Node *));
    for (int i = 0; nodes && i < root_count; i++)
        nodes[i] = roots[i].node;
    if (nodes)
        walk->nodes = nodes_behind(scope, nodes, root_count, 0);
    size_t output_count = 0;
    for (int i = 0; i < walk->nodes.count; i++)
        output_count += (size_t)walk->nodes.items[i]->output_count;
    Gather *gathers = scope_allocate(scope, output_count, sizeof *gathers);
    walk->visits = scope_allocate(scope, (size_t)walk->nodes.count, sizeof(Visit));
    for (int i = 0; walk->visits && i < walk->nodes.count; gathers += walk->nodes.items[i++]->output_count)
        walk->visits[i].outputs = gathers;
    list_leaves(scope, walk, roots, root_count);
    for (int i = 0; i < sources.count && !scope->error; i++) {
        const Edge edge = edge_of(scope, sources.items[i]);
        Gather *gather = gather_of(walk, edge);
        if (gather && REQUIRE(scope, !gather->target, BK_ERROR_ARGUMENT, "grad: input %d is given twice", i)) {
            gather->asked = true;
            gather->target = walk->targets ? walk->targets[i] : NULL;
        }
        if (gather && edge.node)
            visit_of(walk, edge.node)->needed = true;
    }
    for (int i = walk->nodes.count - 1; i >= 0 && !scope->error; i--) {
        const Node *node = walk->nodes.items[i];
        Visit *visit = &walk->visits[i];
        for (int j = 0; j < node->input_count; j++)
            visit->runs |= is_wanted(walk, node->edges[j]);
        visit->needed |= visit->runs || walk->accumulates;
        if (visit->runs)
            check_node(scope, node);
    }
}

// Takes over `grad`, a reference of the caller's own.
static void fill_slot(Scope *scope, Tensor *holder, Tensor *grad) {
    const bool unshared = reference_count(grad) == 1 && covers_storage(grad) && reference_count(grad->storage) == 1 &&
                          !storage_is_pinned(grad->storage);
    if (!scope_own(scope, grad))
        return;
    Tensor *held = tensor_grad(scope, holder);
    if (scope->context->modes[BK_MODE_GRAD]) {
        tensor_set_grad(scope, holder, held ? FORMULA(scope, "a, b: a + b", held, grad) : clone_tensor(scope, grad));
    } else if (held) {
        formula_with(scope, "a, b: a + b", TENSORS(held, grad), &(FormulaOptions){.into = {held}});
    } else if (unshared && !needs_grad(grad)) {
        tensor_set_grad(scope, holder, grad);
    } else {
        Tensor *copy = tensor_new_like(scope, holder, holder->dtype);
        assign(scope, copy, grad);
        tensor_set_grad(scope, holder, copy);
    }
}

static void add_to_sum(Scope *scope, Gather *gather, Tensor *grad) {
    if (gather->sum)
        grad = FORMULA(scope, "a, b: a + b", gather->sum, grad);
    if (scope->error)
        return;
    release(gather->sum);
    gather->sum = retain(grad);
}

static void add_slices_to_sum(Scope *scope, Gather *gather) {
    const char *origin = scope->origin;
    scope->origin = "slice";
    if (gather->slices && gather->slices->parts.count)
        add_to_sum(scope, gather, slices_join(scope, gather->slices));
    scope->origin = origin;
}

// Once all its parts have arrived. In a scope of its own, so that the sum is known to be unshared.
static void complete_sum(Scope *outer, Gather *gather, Hook *hooks, int output) {
    if (!gather->slices && !hooks)
        return;
    Scope scope;
    scope_nest(&scope, outer);
    add_slices_to_sum(&scope, gather);
    Tensor *sum = gather->sum && hooks && !scope.error ? scope_own(&scope, retain(gather->sum)) : NULL;
    if (sum) {
        release(sum);
        gather->sum = NULL;
        add_to_sum(&scope, gather, hooks_run(&scope, hooks, output, sum));
    }
    scope_check(outer, scope_close(&scope));
}

static void deliver_slice(Scope *scope, Gather *gather, const Node *node, Tensor *grad) {
    if (!gather->slices && !scope_check_memory(scope, (gather->slices = calloc(1, sizeof *gather->slices)) != NULL))
        return;
    if (!slices_can_take(gather->slices, slice_of_node(node)))
        add_slices_to_sum(scope, gather);
    slices_add(scope, gather->slices, node, grad);
}

static void free_gather(Gather *gather) {
    release(gather->sum);
    if (gather->slices)
        slices_free(gather->slices);
    free(gather->slices);
}

static void store_sum(Scope *scope, Gather *gather) {
    if (!gather->target || !gather->sum)
        return;
    assign(scope, gather->target, scope_own(scope, gather->sum) ? gather->sum : failed_tensor());
    gather->sum = NULL;
    gather->stored = true;
}

static void settle_leaf(Scope *scope, Walk *walk, Edge edge) {
    Gather *gather = edge.leaf ? gather_of(walk, edge) : NULL;
    if (!gather || --gather->awaited)
        return;
    complete_sum(scope, gather, edge.leaf->hooks, 0);
    if (!gather->sum || !(walk->accumulates || walk->targets) || scope->error)
        return;
    if (walk->targets) {
        store_sum(scope, gather); // at once, so that a plan fuses the store
        return;
    }
    Tensor *sum = gather->sum;
    gather->sum = NULL;
    fill_slot(scope, edge.leaf, sum);
    GradHook *hook = edge.leaf->hook;
    if (!hook || scope->error)
        return;
    hook->ready(scope, hook, edge.leaf);
    for (int i = 0; i < walk->hooks.count; i++)
        if (walk->hooks.items[i] == hook)
            return;
    scope_check_memory(scope, ARRAY_PUSH(&walk->hooks, hook));
}

static void deliver(Scope *scope, Walk *walk, Edge edge, const Spec *spec, Tensor *grad) {
    grad = sum_to(scope, grad, spec->rank, spec->shape);
    add_to_sum(scope, gather_of(walk, edge), to_device(scope, cast(scope, grad, spec->dtype), spec->device));
}

static void run_rule(Scope *scope, Walk *walk, Node *node, const Gather *outputs) {
    const size_t count = (size_t)node->output_count + (size_t)node->saved_count + (size_t)node->input_count;
    Tensor **dy = scope_allocate(scope, count + (size_t)node->input_count, sizeof(Tensor *));
    if (!dy)
        return;
    Tensor **saved = dy + node->output_count, **grads = saved + node->saved_count;
    bool *wants = (bool *)(dy + count), any = false;
    for (int i = 0; i < node->output_count; i++)
        any |= (dy[i] = outputs[i].sum) != NULL;
    if (!any)
        return;
    for (int i = 0; i < node->output_count && node->hooks; i++)
        if (dy[i] && outputs[i].asked)
            dy[i] = hooks_run(scope, node->hooks, i, dy[i]);
    if (slice_of_node(node) && !scope->context->modes[BK_MODE_GRAD]) {
        deliver_slice(scope, gather_of(walk, node->edges[0]), node, dy[0]);
        return;
    }
    check_node(scope, node); // an earlier rule may have changed what this one saved
    for (int i = 0; i < node->saved_count; i++)
        saved[i] = node_unpack(scope, node, i);
    for (int i = 0; i < node->input_count; i++)
        wants[i] = is_wanted(walk, node->edges[i]);
    if (scope->error)
        return;
    node->rule(scope, &(Backward){node->payload, node->specs, saved, dy, wants, grads, node});
    for (int i = 0; i < node->input_count && !scope->error; i++)
        if (wants[i] && grads[i])
            deliver(scope, walk, node->edges[i], &node->specs[i], grads[i]);
    scope->error = error_prefix(scope->error, "the gradient of %s", node->name);
}

// Each stage has a scope of its own, so that a gradient is freed, or is known to be unshared, as early as may be.
static void pass_node(Scope *scope, Walk *walk, int position, int flags) {
    Node *node = walk->nodes.items[position];
    const Visit *visit = &walk->visits[position];
    Scope stage;
    scope_nest(&stage, scope);
    stage.origin = node->name;
    // As in PyTorch, a gradient that is asked for and also passed on is returned as it was before its hooks.
    for (int i = 0; i < node->output_count; i++)
        complete_sum(&stage, &visit->outputs[i], visit->outputs[i].asked && visit->runs ? NULL : node->hooks, i);
    if (visit->runs && !stage.error)
        run_rule(&stage, walk, node, visit->outputs);
    if (!scope_check(scope, scope_close(&stage)))
        return;
    scope_nest(&stage, scope);
    for (int i = 0; i < node->output_count; i++) {
        Gather *output = &visit->outputs[i];
        if (output->asked || !output->sum)
            continue;
        if (node->sinks[i] && walk->accumulates)
            fill_slot(&stage, node->sinks[i], output->sum);
        else
            release(output->sum);
        output->sum = NULL;
    }
    if (visit->runs && !(flags & BK_RETAIN_GRAPH))
        node_spend(node);
    for (int i = 0; i < node->input_count; i++)
        settle_leaf(&stage, walk, node->edges[i]);
    scope_check(scope, scope_close(&stage));
}

static bool calls_back(const Walk *walk) {
    for (int i = 0; i < walk->nodes.count; i++)
        if (walk->nodes.items[i]->attachment || hooks_exist(walk->nodes.items[i]->hooks))
            return true;
    for (int i = 0; i < walk->leaf_count; i++)
        if (hooks_exist(walk->leaves[i].leaf->hooks))
            return true;
    return false;
}

// The nodes of one compiled call stand together, and their gradients are planned together.
static void pass_nodes(Scope *scope, Walk *walk, int flags) {
    const bool is_eager = !scope->context->observer, trusts_host = walk->targets && !calls_back(walk);
    for (int i = 0; i < walk->nodes.count && !scope->error;) {
        const CallStamp stamp = walk->nodes.items[i]->stamp;
        if (is_eager && stamp.routines)
            stamp.begin_backward(scope, stamp.routines, trusts_host);
        for (; i < walk->nodes.count && !scope->error && walk->nodes.items[i]->stamp.call == stamp.call; i++)
            pass_node(scope, walk, i, flags);
        if (is_eager && stamp.routines && scope->context->observer)
            scope->context->observer->calls->finish(scope);
    }
}

static void check_root(Scope *scope, Tensor *root, const Tensor *seed, int position) {
    REQUIRE(scope, needs_grad(root), BK_ERROR_AUTOGRAD,
            "backward: output %d does not require a gradient, since nothing that it came from did", position);
    if (seed)
        REQUIRE(scope, has_shape(seed, root->rank, root->shape), BK_ERROR_SHAPE,
                "backward: a gradient of shape %s does not fit an output of shape %s", SHAPE_TEXT(seed),
                SHAPE_TEXT(root));
    else
        REQUIRE(scope, element_count(root) == 1, BK_ERROR_AUTOGRAD,
                "backward: an output of shape %s is not a scalar. Sum it, or give its gradient", SHAPE_TEXT(root));
}

static void free_walk(Walk *walk) {
    for (int i = 0; walk->visits && i < walk->nodes.count; i++)
        for (int j = 0; j < walk->nodes.items[i]->output_count; j++)
            free_gather(&walk->visits[i].outputs[j]);
    for (int i = 0; i < walk->leaf_count; i++)
        free_gather(&walk->leaves[i]);
    free(walk->nodes.items);
    free(walk->hooks.items);
}

static void run_walk(Scope *scope, Walk *walk, Tensors roots, Tensor *const *seeds, Tensors sources, int flags) {
    if (observer_of(scope))
        scope->context->observer->calls->before_backward(scope, sources, flags & BK_CREATE_GRAPH);
    Edge *edges = scope_allocate(scope, (size_t)roots.count, sizeof *edges);
    for (int i = 0; i < roots.count && !scope->error; i++) {
        check_root(scope, roots.items[i], seeds ? seeds[i] : NULL, i);
        edges[i] = edge_of(scope, roots.items[i]);
        if (edges[i].node) // a rule may change the root in place
            scope_own(scope, retain(edges[i].node));
    }
    if (!scope->error)
        plan_walk(scope, walk, edges, roots.count, sources);
    for (int i = 0; i < sources.count && !scope->error; i++)
        REQUIRE(scope, flags & BK_ALLOW_UNUSED || gather_of(walk, edge_of(scope, sources.items[i])), BK_ERROR_AUTOGRAD,
                "grad: the outputs do not depend on input %d. Use allow_unused=True if that is meant", i);

    Scope inner;
    scope_nest(&inner, scope);
    inner.inside_op = inner.trains = true;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, (flags & BK_CREATE_GRAPH) != 0);
    for (int i = 0; i < roots.count && !scope->error && !inner.error; i++) {
        const Spec spec = spec_of(roots.items[i]);
        deliver(&inner, walk, edges[i], &spec, seeds && seeds[i] ? seeds[i] : tensor_full(&inner, &spec, ROW_MAJOR, 1));
        settle_leaf(&inner, walk, edges[i]);
    }
    if (!scope->error)
        pass_nodes(&inner, walk, flags);
    for (int i = 0; i < walk->hooks.count && !inner.error; i++)
        walk->hooks.items[i]->finished(&inner, walk->hooks.items[i]);
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
    scope_check(scope, scope_close(&inner));
}

void backward(Scope *scope, Tensors roots, Tensor *const *seeds, int flags) {
    Walk walk = {.accumulates = true};
    run_walk(scope, &walk, roots, seeds, NO_TENSORS, flags);
    free_walk(&walk);
}

static void check_sources(Scope *scope, Tensors sources) {
    for (int i = 0; i < sources.count; i++)
        REQUIRE(scope, needs_grad(sources.items[i]), BK_ERROR_AUTOGRAD, "grad: input %d does not require a gradient",
                i);
}

void gradients(Scope *scope, Tensors roots, Tensor *const *seeds, Tensors sources, int flags, Tensor **grads) {
    Walk walk = {0};
    check_sources(scope, sources);
    run_walk(scope, &walk, roots, seeds, sources, flags);
    for (int i = 0; i < sources.count; i++) {
        const Gather *gather = scope->error ? NULL : gather_of(&walk, edge_of(scope, sources.items[i]));
        grads[i] = gather && gather->sum ? scope_own(scope, retain(gather->sum)) : NULL;
        REQUIRE(scope, grads[i] || flags & BK_ALLOW_UNUSED, BK_ERROR_AUTOGRAD,
                "grad: no gradient reaches input %d. Use allow_unused=True if that is meant", i);
    }
    free_walk(&walk);
}

void store_gradients_in(Scope *scope, Tensors roots, Tensor *const *seeds, Tensors sources, int flags,
                        Tensor *const *targets, int32_t *reached) {
    Walk walk = {.targets = targets};
    check_sources(scope, sources);
    for (int i = 0; i < sources.count; i++)
        REQUIRE(scope, has_shape(targets[i], sources.items[i]->rank, sources.items[i]->shape), BK_ERROR_SHAPE,
                "grad: input %d has the shape %s, but its target %s", i, SHAPE_TEXT(sources.items[i]),
                SHAPE_TEXT(targets[i]));
    run_walk(scope, &walk, roots, seeds, sources, flags | BK_ALLOW_UNUSED);
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    for (int i = 0; i < sources.count && !scope->error; i++) {
        Gather *gather = gather_of(&walk, edge_of(scope, sources.items[i]));
        if (gather)
            store_sum(scope, gather);
    }
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
    for (int i = 0; i < sources.count && !scope->error; i++) {
        const Gather *gather = gather_of(&walk, edge_of(scope, sources.items[i]));
        reached[i] = gather && gather->stored;
    }
    free_walk(&walk);
}
