// The end of a capture: from what was recorded to a variant, and its first run.
#include "core/autograd/autograd.h"
#include "core/launch/placement.h"
#include "core/plan/capture.h"
#include "core/plan/variant.h"

static void mark_result(Capture *capture, const Sighting *sighting) {
    Value *value = sighting->value >= 0 ? &capture->trace.values.items[sighting->value] : NULL;
    if (value && value->role == ROLE_TEMPORARY) {
        value->role = ROLE_RESULT;
        capture->origins[sighting->value].dtype = sighting->spec.dtype;
    }
}

// A write that needed plain order gave the storage a temporary buffer, whose values must go home.
static void write_back(Scope *scope, Capture *capture) {
    for (int i = 0; i < capture->variant->witnesses.count; i++) {
        const Sighting *seen = &capture->variant->witnesses.items[i].seen;
        const struct Origin origin = seen->value >= 0 ? capture->origins[seen->value] : (struct Origin){0};
        Buffer *current = origin.storage ? scope_own(scope, storage_buffer(origin.storage)) : NULL;
        if (current && current->pending) {
            copy_buffer(scope, origin.buffer, current, seen->spec.dtype);
            release(storage_exchange(origin.storage, retain(origin.buffer)));
        }
    }
}

static void sight_gradients(Scope *scope, Capture *capture) {
    for (int i = 0; i < capture->variant->witnesses.count && !scope->error; i++) {
        const Witness *witness = &capture->variant->witnesses.items[i];
        if (!witness->grad_set)
            continue;
        REQUIRE(scope,
                witness->found != BY_ARGUMENT ||
                    table_find(&capture->witnesses, capture->inputs.items[witness->index]) < 0,
                BK_ERROR_CAPTURE,
                "a compiled function sets the gradient of its argument %d, and also reaches that "
                "tensor in another way. Do not pass it as an argument",
                witness->index);
        const Sighting after = capture_sight(scope, capture, witness->handle->grad);
        capture->variant->witnesses.items[i].grad_after = after;
        mark_result(capture, &after);
    }
}

// Any other tensor that the function made and still holds becomes state, which each replay writes.
static void keep_escaped(Scope *scope, Capture *capture) {
    for (int i = 0; i < capture->variant->forward_values && !scope->error; i++) {
        Buffer *buffer = capture->origins[i].buffer;
        const Value *value = &capture->trace.values.items[i];
        if (value->role != ROLE_TEMPORARY || !buffer->holder)
            continue;
        if (!scope_check(scope, buffer->device->backend->allocate(buffer->device, buffer->bytes, &buffer->data)))
            return;
        Storage *storage = capture->origins[i].storage = retain(buffer->holder);
        buffer->pending = false;
        capture->trace.values.items[i].role = ROLE_SLOT;
        capture->variant->provisional = true;
        static const DType by_size[] = {[1] = BK_U8, [2] = BK_BF16, [4] = BK_I32, [8] = BK_I64};
        Tensor whole = {
            .dtype = by_size[buffer->bytes / (size_t)storage->count], .device = buffer->device, .storage = storage};
        Capture *paused = capture_pause(scope);
        Tensor *handle = tensor_alias(scope, &whole, 1, &storage->count, &(int64_t){1}, 0);
        capture_resume(scope, paused);
        if (scope_check_memory(scope, table_put(&capture->values, storage, i)))
            capture_add_witness(scope, capture, handle, BY_HANDLE, 0);
    }
}

static void describe_slots(Capture *capture, Cell *cells) {
    Value *values = capture->trace.values.items;
    for (int i = 0; i < capture->recorded_values; i++) {
        cells[i].dtype = capture->origins[i].dtype;
        if (values[i].role != ROLE_SLOT)
            continue;
        cells[i].written = is_accessed(&capture->trace, i, 0, capture->trace.steps.count, false);
        cells[i].alignment = (int)((uintptr_t)capture->origins[i].buffer->data % 16);
        cells[i].checked = capture->origins[i].storage; // each storage has one slot
        cells[i].lent = capture->origins[i].storage->loans > 0;
        cells[i].movable = values[i].resident = true;
        values[i].steady = !cells[i].written;
    }
    for (int i = 0; i < capture->variant->witnesses.count; i++) {
        const Witness *witness = &capture->variant->witnesses.items[i];
        const int slot = witness->seen.value;
        if (slot < 0)
            continue;
        cells[slot].dtype = witness->seen.spec.dtype;
        cells[slot].movable &= witness->found != BY_ARGUMENT || capture->origins[slot].laid_out;
        values[slot].resident &= witness->found == BY_HANDLE;
        values[slot].steady &= witness->found == BY_HANDLE && !(capture->trains && witness->needs_grad);
    }
}

static void *zeroed(Scope *scope, int count, size_t item_bytes) {
    void *items = calloc((size_t)count + 1, item_bytes);
    scope_check_memory(scope, items);
    return items;
}

// Those that the backward part uses, but neither makes nor finds in the block of saved values.
static void list_held_values(Scope *scope, Variant *variant) {
    const Executable *executable = &variant->executable;
    bool *used = scope_allocate(scope, (size_t)executable->values.count, sizeof *used);
    for (int i = executable->parts[PART_BACKWARD]; used && i < executable->actions.count; i++) {
        const Action *action = &executable->actions.items[i];
        for (int j = action->first_use; j < action->first_use + action->use_count; j++)
            if (executable->uses.items[j].use.value >= 0)
                used[executable->uses.items[j].use.value] = true;
        if (action->packed >= 0)
            used[action->packed] = true;
    }
    for (int i = 0; used && i < executable->values.count; i++) {
        const Role role = executable->values.items[i].role;
        if (used[i] &&
            (role == ROLE_SLOT || role == ROLE_DERIVED || (role == ROLE_RESULT && i < variant->forward_values)))
            scope_check_memory(scope, ARRAY_PUSH(&variant->held, i));
    }
}

static void equip(Scope *scope, Capture *capture, const Cell *slots) {
    Variant *variant = capture->variant;
    const Executable *executable = &variant->executable;
    variant->cells = zeroed(scope, executable->values.count, sizeof(Cell));
    variant->addresses = zeroed(scope, executable->values.count, sizeof(char *));
    variant->keys = zeroed(scope, variant->draws, sizeof(int64_t));
    variant->found = zeroed(scope, variant->witnesses.count, sizeof(Tensor *));
    if (scope->error)
        return;
    memcpy(variant->cells, slots, (size_t)capture->recorded_values * sizeof(Cell));
    list_held_values(scope, variant);
    for (int i = 0; i < executable->values.count && !scope->error; i++) {
        const Value *value = &executable->values.items[i];
        Cell *cell = &variant->cells[i];
        if ((value->role == ROLE_SLOT && !ARRAY_PUSH(&variant->slots, i)) ||
            (value->role == ROLE_RESULT && !ARRAY_PUSH(&variant->result_values, i)))
            scope_check(scope, out_of_memory());
        if ((value->role == ROLE_DERIVED || value->role == ROLE_REMOTE) &&
            scope_check(scope, buffer_new(value->device, value->bytes, value->layout, false, &cell->buffer)))
            variant->addresses[i] = cell->buffer->data;
        // The first run fills the very buffer that the function saw, in case it has kept a handle on it.
        Buffer *seen = value->role == ROLE_RESULT && i < variant->forward_values ? capture->origins[i].buffer : NULL;
        if (seen && scope_check(scope, seen->device->backend->allocate(seen->device, seen->bytes, &seen->data))) {
            seen->pending = false;
            cell->buffer = retain(seen);
        }
    }
}

// NumPy and Julia lack bf16, so a half result is mostly cast to f32 next. A device that compiles its kernels can do
// that one along with the plan's.
static void foresee_widening(const Spec *result) {
    const int64_t count = shape_product(result->shape, result->rank);
    if (!dtype_is_float(result->dtype) || dtype_size(result->dtype) != 2 || !count || !result->device ||
        !result->device->backend->graph_new)
        return;
    const int64_t dense = 1;
    const Map cast = copy_map(1, &count, result->dtype, &dense, BK_F32, &dense, REDUCE_NONE);
    const Job job = {.kind = JOB_MAP, .modes.tune = true, .map_count = 1, .maps = &cast};
    Kernel *kernel = NULL;
    release(result->device->backend->prepare(result->device, &job, &kernel));
    release(kernel);
}

static void build(Scope *scope, Capture *capture, Tensors results) {
    Variant *variant = capture->variant;
    write_back(scope, capture);
    for (int i = 0; i < results.count && !scope->error; i++) {
        const Sighting sighting = capture_sight(scope, capture, results.items[i]);
        mark_result(capture, &sighting);
        scope_check_memory(scope, ARRAY_PUSH(&variant->results, sighting));
    }
    sight_gradients(scope, capture);
    variant->forward_values = capture->recorded_values;
    Scope inner; // whose temporaries must be gone before what has escaped is counted
    scope_nest(&inner, scope);
    if (!scope->error)
        record_backward(&inner, capture, results);
    scope_check(scope, scope_close(&inner));
    for (int i = 0; i < variant->source_grads.count; i++)
        mark_result(capture, &variant->source_grads.items[i]);
    keep_escaped(scope, capture);
    Cell *slots = scope_allocate(scope, (size_t)capture->recorded_values, sizeof(Cell));
    if (!slots || !scope_check(scope, retain(capture->trace.error)))
        return;
    describe_slots(capture, slots);
    optimise_trace(&capture->trace);
    if (scope_check(scope, executable_build(&capture->trace, &variant->executable)))
        equip(scope, capture, slots);
    for (int i = 0; i < variant->results.count && !scope->error; i++)
        foresee_widening(&variant->results.items[i].spec);
}

void plan_end(Scope *scope, int64_t tag, Tensors results, Tensor **outputs) {
    Capture *capture = scope->context->capture;
    Plan *plan = scope_own(scope, retain(capture->plan));
    Variant *variant = scope_own(scope, retain(capture->variant));
    Tensor **inputs = scope_allocate(scope, (size_t)capture->inputs.count, sizeof(Tensor *));
    const int input_count = capture->inputs.count;
    for (int i = 0; inputs && i < input_count; i++)
        inputs[i] = scope_own(scope, retain(capture->inputs.items[i]));
    if (!scope->error)
        build(scope, capture, results);
    plan_cancel(scope->context);
    if (scope->error)
        return;
    variant->tag = tag;
    plan_lock(plan);
    // A function that changed its own conditions would not do the same again.
    const Conditions now = conditions_now(scope->context, variant->conditions.key, input_count);
    if (memcmp(&now, &variant->conditions, sizeof now) == 0)
        plan_keep(scope, plan, variant);
    plan->captures++;
    REQUIRE(scope, variant_find_tensors(variant, (Tensors){inputs, input_count}) != MISFITS, BK_ERROR_CAPTURE,
            "a tensor that a compiled function uses was replaced or frozen while it was being captured");
    replay_and_unlock(scope, plan, variant, outputs);
}
