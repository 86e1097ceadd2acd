// Operators that run subgraphs. The host takes each decision and unrolls each loop, so plans and autograd see only the
// ops that ran.
#include "core/onnx/operators/operator.h"

static const Subgraph *subgraph(const Task *task, const char *name) { return node_option(task->node, name)->graph; }

static void require_subgraph(Scope *scope, const OnnxNode *node, const char *name) {
    REQUIRE(scope, node_option(node, name), BK_ERROR_FORMAT, "it lacks the attribute %s", name);
}

static Wiring wire_if(Scope *scope, const OnnxNode *node) {
    require_subgraph(scope, node, "then_branch");
    require_subgraph(scope, node, "else_branch");
    return (Wiring){.output_count = node->output_count, .chooses = true};
}

static void run_if(Task *task) {
    task->handed = slot_list_new(task->scope);
    run_subgraph(task, subgraph(task, int_input(task, 0, 0) ? "then_branch" : "else_branch"), NULL, task->handed);
}

// ---- What the loops share ----

typedef struct {
    Task *task;
    const Subgraph *body;
    Wiring wiring;
    Slot *inputs;      // of the next iteration, without references
    SlotList *results; // of the last one
    // What each iteration gave for the outputs after the carried ones.
    SlotList **collected;
    int collected_count;
} Iteration;

static Wiring wire_body(Scope *scope, const OnnxNode *node, bool counts, int carried) {
    require_subgraph(scope, node, "body");
    REQUIRE(scope, carried <= node->output_count, BK_ERROR_FORMAT, "it carries %d values, but has %d outputs", carried,
            node->output_count);
    return (Wiring){counts ? carried + 2 : node->input_count, node->output_count + counts, counts, carried};
}

static Iteration begin_loop(Task *task) {
    Scope *scope = task->scope;
    const Wiring wiring = task->node->kind->wiring(scope, task->node);
    const int count = task->node->output_count - wiring.carried;
    const Iteration loop = {task,
                            subgraph(task, "body"),
                            wiring,
                            scope_allocate(scope, (size_t)wiring.input_count, sizeof(Slot)),
                            slot_list_new(scope),
                            (SlotList **)scope_allocate(scope, (size_t)count, sizeof(SlotList *)),
                            count};
    for (int i = 0; i < wiring.input_count && !scope->error; i++)
        loop.inputs[i] = input_slot(task, i);
    for (int i = 0; i < count && !scope->error; i++)
        loop.collected[i] = slot_list_new(scope);
    return loop;
}

static Slot *carried_values(const Iteration *loop) { return loop->inputs + (loop->wiring.counts ? 2 : 0); }

static bool read_condition(const Task *task, Slot slot) {
    const Ints values = slot.kind == SLOT_TENSOR ? slot_ints(task, slot) : (Ints){0};
    return REQUIRE(task->scope, values.count == 1, BK_ERROR_SHAPE, "the body's condition must be one value") &&
           values.items[0];
}

// Sets the inputs that are not carried. The task's scope lasts for this iteration.
typedef void (*Feed)(const Task *task, Iteration *loop, int64_t number);

// False if the body asks to stop.
static bool run_iteration(const Task *task, Iteration *loop) {
    Scope *scope = task->scope;
    const Wiring wiring = loop->wiring;
    run_subgraph(task, loop->body, loop->inputs, loop->results);
    if (scope->error)
        return false;
    const Slot *results = loop->results->slots.items + wiring.counts;
    memcpy(carried_values(loop), results, (size_t)wiring.carried * sizeof(Slot));
    for (int i = 0; i < loop->collected_count; i++) {
        const Slot result = results[wiring.carried + i];
        if (REQUIRE(scope, result.kind == SLOT_TENSOR, BK_ERROR_TYPE,
                    "the body's output %d is %s, but must be a tensor", wiring.counts + wiring.carried + i,
                    slot_kind_text(result.kind)))
            slot_list_add(scope, loop->collected[i], result);
    }
    return !wiring.counts || read_condition(task, loop->results->slots.items[0]);
}

// Hands on the carried values at the end.
static void iterate(Iteration *loop, int64_t count, Feed feed) {
    Scope *outer = loop->task->scope;
    bool goes_on = true;
    for (int64_t number = 0; goes_on && number < count && count_iteration(loop->task); number++) {
        Scope scope;
        scope_nest(&scope, outer);
        Task step = *loop->task;
        step.scope = &scope;
        feed(&step, loop, number);
        goes_on = run_iteration(&step, loop);
        scope_check(outer, error_prefix(scope_close(&scope), "iteration %" PRId64, number));
    }
    for (int i = 0; i < loop->wiring.carried && !outer->error; i++)
        hand_on(loop->task, carried_values(loop)[i]);
}

// Without an iteration, only the body's declaration tells the type and the other extents.
static Slot stack_of_nothing(const Task *task, const OnnxPort *port, int64_t axis) {
    Spec spec = {port->dtype, MAX(port->rank, 0), .device = task->device};
    for (int i = 0; i < spec.rank; i++)
        spec.shape[i] = MAX(port->shape[i], 0);
    if (!REQUIRE(task->scope, port->dtype, BK_ERROR_UNSUPPORTED,
                 "it has no iteration, and its body declares no type for an output") ||
        !check_shape(task->scope, spec.dtype, spec.rank, spec.shape))
        return (Slot){0};
    const int place = port->rank < 0 ? 0 : normal_axis(task->scope, axis, spec.rank + 1);
    Tensor *one = unsqueeze(task->scope, broadcast_zeros(task->scope, &spec), place);
    return (Slot){slice(task->scope, one, place, 0, 0, 1)};
}

// The lists of Scan's attributes are all zeros where they are absent.
static int64_t listed_option(const Task *task, const char *name, int position) {
    const Ints list = ints_option(task, name);
    return position < list.count ? list.items[position] : 0;
}

static void hand_on_stacks(const Iteration *loop) {
    Task *task = loop->task;
    const OnnxPort *ports = loop->body->outputs.items + loop->wiring.counts + loop->wiring.carried;
    for (int i = 0; i < loop->collected_count && !task->scope->error; i++) {
        const int64_t axis = listed_option(task, "scan_output_axes", i);
        const Slot parts = sequence_of(loop->collected[i]);
        Slot stack = parts.length ? join_sequence(task, parts, "stack", axis) : stack_of_nothing(task, &ports[i], axis);
        if (parts.length && listed_option(task, "scan_output_directions", i))
            stack.tensor = CALL(task, "flip", ATTRS(int_attr("dims", axis)), stack.tensor);
        hand_on(task, stack);
    }
}

// ---- Loop ----

static Wiring wire_loop(Scope *scope, const OnnxNode *node) {
    return wire_body(scope, node, true, MAX(node->input_count - 2, 0));
}

static void feed_counters(const Task *task, Iteration *loop, int64_t number) {
    loop->inputs[0] = host_slot(task, BK_I64, loop->body->inputs.items[0].rank == 1, number);
    loop->inputs[1] = host_slot(task, BK_BOOL, loop->body->inputs.items[1].rank == 1, true);
}

// As in ONNX Runtime, the body's condition counts even if the node has none of its own.
static void run_loop(Task *task) {
    Iteration loop = begin_loop(task);
    iterate(&loop, int_input(task, 1, true) ? int_input(task, 0, INT64_MAX) : 0, feed_counters);
    hand_on_stacks(&loop);
}

// ---- Scan ----

static const char *scan_lacks(const OnnxNode *node, int opset) {
    (void)node;
    return opset < 9 ? "before opset 9" : NULL;
}

static void require_one_each(Scope *scope, const OnnxNode *node, const char *name, int count) {
    const Option *option = node_option(node, name);
    REQUIRE(scope, !option || option->ints.count == count, BK_ERROR_FORMAT,
            "its attribute %s has %d values, but needs %d", name, option->ints.count, count);
}

static Wiring wire_scan(Scope *scope, const OnnxNode *node) {
    const Option *option = node_option(node, "num_scan_inputs");
    if (!REQUIRE(scope, option && option->integer >= 1 && option->integer <= node->input_count, BK_ERROR_FORMAT,
                 "its attribute num_scan_inputs must be from 1 to %d", node->input_count))
        return (Wiring){0};
    for (int i = 0; i < node->input_count; i++) // only opset 8 had an optional one
        REQUIRE(scope, node->inputs[i] != ABSENT, BK_ERROR_FORMAT, "it lacks input %d", i);
    const int scanned = (int)option->integer;
    const Wiring wiring = wire_body(scope, node, false, node->input_count - scanned);
    require_one_each(scope, node, "scan_input_axes", scanned);
    require_one_each(scope, node, "scan_input_directions", scanned);
    require_one_each(scope, node, "scan_output_axes", node->output_count - wiring.carried);
    require_one_each(scope, node, "scan_output_directions", node->output_count - wiring.carried);
    return wiring;
}

static int scanned_axis(const Task *task, const Tensor *x, int position) {
    require_rank(task, x, 1, MAX_RANK);
    return normal_axis(task->scope, listed_option(task, "scan_input_axes", position), x->rank);
}

static void feed_slices(const Task *task, Iteration *loop, int64_t number) {
    for (int i = 0, input = loop->wiring.carried; input < loop->wiring.input_count; i++, input++) {
        Slot slot = placed_input(task, input);
        const int64_t index = listed_option(task, "scan_input_directions", i) ? -1 - number : number;
        slot.tensor =
            CALL(task, "select", ATTRS(int_attr("dim", scanned_axis(task, slot.tensor, i)), int_attr("index", index)),
                 slot.tensor);
        loop->inputs[input] = slot;
    }
}

static void run_scan(Task *task) {
    Iteration loop = begin_loop(task);
    int64_t length = 0;
    for (int i = 0; loop.wiring.carried + i < loop.wiring.input_count; i++) {
        const Tensor *x = input_slot(task, loop.wiring.carried + i).tensor;
        const int64_t own = x->shape[scanned_axis(task, x, i)];
        REQUIRE(task->scope, !i || own == length, BK_ERROR_SHAPE,
                "it scans inputs of the lengths %" PRId64 " and %" PRId64 ", which must be equal", length, own);
        length = own;
    }
    iterate(&loop, length, feed_slices);
    hand_on_stacks(&loop);
}

// ---- SequenceMap ----

static Wiring wire_map(Scope *scope, const OnnxNode *node) { return wire_body(scope, node, false, 0); }

static void feed_elements(const Task *task, Iteration *loop, int64_t number) {
    for (int i = 0; i < loop->wiring.input_count; i++)
        if (input_slot(task, i).kind == SLOT_SEQUENCE)
            loop->inputs[i] = element_at(input_slot(task, i), (int)number);
}

static void run_map(Task *task) {
    Iteration loop = begin_loop(task);
    const int length = input_slot(task, 0).length;
    for (int i = 1; i < task->node->input_count; i++) {
        const Slot other = input_slot(task, i);
        REQUIRE(task->scope, other.kind != SLOT_SEQUENCE || other.length == length, BK_ERROR_SHAPE,
                "it maps sequences of the lengths %d and %d, which must be equal", length, other.length);
    }
    iterate(&loop, length, feed_elements);
    for (int i = 0; i < loop.collected_count && !task->scope->error; i++)
        hand_on(task, sequence_of(loop.collected[i]));
}

const Operator control_operators[] = {
    {"If", run_if, "condition!", "then_branch:graph else_branch:graph", .outputs = ANY_OUTPUTS, .wiring = wire_if},
    {"Loop", run_loop, "count!?, condition!?, carried@...", "body:graph", .outputs = ANY_OUTPUTS, .wiring = wire_loop},
    {"Scan", run_scan, "inputs?...",
     "body:graph num_scan_inputs:int scan_input_axes:ints scan_input_directions:ints scan_output_axes:ints "
     "scan_output_directions:ints",
     .outputs = ANY_OUTPUTS, .wiring = wire_scan, .lacks = scan_lacks},
    {"SequenceMap", run_map, "sequence*, others@...", "body:graph", .outputs = ANY_OUTPUTS, .wiring = wire_map},
    {0},
};
