// Running a variant whose tensors have been found.
#include "core/plan/variant.h"

static void place_found_cells(Scope *scope, const Variant *variant, const Match *match, Port *ports) {
    for (int i = 0; i < variant->cells.count && !scope->error; i++) {
        const Cell *cell = &variant->cells.items[i];
        Storage *storage = match->storages[i];
        if (cell->is_made || cell->value == NO_VALUE)
            continue;
        Buffer *buffer = storage_buffer(storage);
        if (!layout_equals(buffer->layout, cell->layout)) {
            release(buffer);
            storage_lay_out(scope, storage, cell->dtype, cell->layout);
            buffer = storage_buffer(storage);
        }
        ports[cell->value] = (Port){scope_own(scope, buffer), scope_own(scope, retain(storage)),
                                    cell->offset + match->shifts[i] * dtype_size(cell->dtype), storage->revision};
    }
}

// A gradient from the last replay that nobody else has seen can stay where it is.
static bool may_stay(const Variant *variant, const Match *match, int number) {
    const Witness *witness = &variant->witnesses.items[number];
    const Sighting *after = &witness->grad_after;
    const Tensor *grad = match->found[number]->grad;
    if (!grad || after->cell == NO_CELL || match->storages[after->cell] || !witness->is_leaf ||
        reference_count(grad) != 1 || needs_grad(grad) || !grad->storage || reference_count(grad->storage) != 1)
        return false;
    const Cell *cell = &variant->cells.items[after->cell];
    const Buffer *buffer = grad->storage->buffer;
    return cell->value >= 0 && !buffer->pending && !storage_is_pinned(grad->storage) && buffer->bytes == cell->bytes &&
           buffer->device == cell->device && layout_equals(buffer->layout, cell->layout) &&
           grad->dtype == after->spec.dtype && grad->offset == after->offset &&
           has_shape(grad, after->spec.rank, after->spec.shape) &&
           memcmp(grad->strides, after->strides, (size_t)grad->rank * sizeof(int64_t)) == 0;
}

static void keep_gradients(const Variant *variant, const Match *match, Port *ports, Tensor **grads) {
    for (int i = 0; i < variant->witnesses.count; i++) {
        if (!variant->witnesses.items[i].grad_set || !may_stay(variant, match, i))
            continue;
        const int cell = variant->witnesses.items[i].grad_after.cell;
        grads[i] = match->found[i]->grad;
        match->storages[cell] = grads[i]->storage;
        ports[variant->cells.items[cell].value].buffer = grads[i]->storage->buffer;
        storage_note_write(grads[i]->storage);
    }
}

static Buffer *new_buffer(Scope *scope, Device *device, size_t bytes, Layout layout, bool pending) {
    Buffer *buffer = NULL;
    return !scope->error && scope_check(scope, buffer_new(device, bytes, layout, pending, &buffer))
               ? scope_own(scope, buffer)
               : NULL;
}

static void make_cells(Scope *scope, const Variant *variant, const Match *match, const Port *first, Port *ports) {
    for (int i = 0; i < variant->cells.count && !scope->error; i++) {
        const Cell *cell = &variant->cells.items[i];
        const bool computed = cell->value >= 0;
        if (match->storages[i])
            continue;
        Buffer *buffer = first && computed ? first[cell->value].buffer
                                           : new_buffer(scope, cell->device, cell->bytes, cell->layout, computed);
        if (buffer)
            match->storages[i] =
                scope_own(scope, storage_new(retain(buffer), (int64_t)cell->bytes / dtype_size(cell->dtype)));
        if (computed)
            ports[cell->value].buffer = buffer;
    }
    // The routine also stores what the captured call happened to hold at its end.
    const Log *log = routine_log(variant->routine);
    for (int i = 0; i < log->ports.count; i++) {
        const Value *value = &log->values.items[log->ports.items[i]];
        if (!ports[log->ports.items[i]].buffer)
            ports[log->ports.items[i]].buffer = new_buffer(scope, value->device, value->bytes, (Layout){0}, true);
    }
}

Tensor *variant_show(Scope *scope, const Match *match, const Sighting *sighting) {
    if (!sighting->exists || scope->error)
        return NULL;
    Tensor whole = {.dtype = sighting->spec.dtype,
                    .device = sighting->spec.device,
                    .kind = sighting->kind,
                    .value = sighting->value};
    if (sighting->kind == TENSOR_RANDOM_KEY)
        whole.value.integer = match->keys[sighting->value.integer];
    if (sighting->cell != NO_CELL)
        whole.storage = match->storages[sighting->cell];
    return tensor_alias(scope, &whole, sighting->spec.rank, sighting->spec.shape, sighting->strides,
                        sighting->offset + (whole.storage ? match->shifts[sighting->cell] : 0));
}

void variant_show_results(Scope *scope, const Plan *plan, const Variant *variant, const Match *match,
                          Tensor **outputs) {
    for (int i = 0; i < variant->results.count; i++)
        outputs[i] = variant_show(scope, match, &variant->results.items[i]);
    rebuild_history(scope, plan, variant, match, outputs);
}

static const Arg *draw_numbers(Scope *scope, const Variant *variant, const Match *match) {
    if (!variant->draws)
        return variant->numbers.items;
    Arg *numbers = scope_allocate(scope, (size_t)variant->numbers.count, sizeof *numbers);
    if (!numbers)
        return NULL;
    for (int i = 0; i < variant->numbers.count; i++)
        numbers[i] = variant->numbers.items[i];
    for (int i = 0; i < variant->draws; i++)
        match->keys[i] = generator_draw(scope->context->generator);
    for (int i = 0; i < variant->random_numbers.count; i++)
        numbers[variant->random_numbers.items[i].number].integer = match->keys[variant->random_numbers.items[i].draw];
    return numbers;
}

// A gradient for an argument that has history goes on into that history.
static void store_gradients(Scope *scope, const Variant *variant, const Match *match, Tensor **grads) {
    Tensor **roots = grads + variant->witnesses.count, **seeds = roots + variant->witnesses.count;
    int root_count = 0;
    for (int i = 0; i < variant->witnesses.count && !scope->error; i++) {
        const Witness *witness = &variant->witnesses.items[i];
        if (!witness->grad_set)
            continue;
        if (!passes_gradient_on(variant, witness)) {
            if (grads[i] != match->found[i]->grad)
                tensor_set_grad(scope, match->found[i], grads[i]);
        } else if (grads[i]) {
            roots[root_count] = match->found[i];
            seeds[root_count++] = grads[i];
        }
    }
    if (root_count && !scope->error)
        backward(scope, (Tensors){roots, root_count}, seeds, 0);
}

// Everything is allocated before anything runs.
void variant_run(Scope *scope, Plan *plan, const Variant *variant, const Match *match, const Port *first,
                 Tensor **outputs) {
    const Log *log = routine_log(variant->routine);
    Port *ports = scope_allocate(scope, (size_t)log->values.count, sizeof *ports);
    Tensor **grads = scope_allocate(scope, 3 * (size_t)variant->witnesses.count, sizeof(Tensor *));
    place_found_cells(scope, variant, match, ports);
    if (scope->error)
        return;
    if (!first)
        keep_gradients(variant, match, ports, grads);
    make_cells(scope, variant, match, first, ports);
    for (int i = 0; i < variant->witnesses.count; i++)
        if (variant->witnesses.items[i].grad_set && !grads[i])
            grads[i] = variant_show(scope, match, &variant->witnesses.items[i].grad_after);
    const Arg *numbers = draw_numbers(scope, variant, match);
    for (int i = 0; i < variant->cells.count && !scope->error; i++)
        if (variant->cells.items[i].written)
            storage_note_write(match->storages[i]);
    if (outputs)
        variant_show_results(scope, plan, variant, match, outputs);
    routine_run(scope, plan->routines, variant->routine, ports, numbers);
    if (scope->error)
        return;
    count_flops(scope->context, log->flops);
    store_gradients(scope, variant, match, grads);
}
