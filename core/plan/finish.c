// The end of a capture: from what it has noted to a variant.
#include "core/plan/variant.h"

const char *variant_sight_effects(Scope *scope, Capture *capture, Tensors results) {
    Variant *variant = capture->variant;
    const char *obstacle = NULL;
    for (int i = 0; i < results.count && !scope->error; i++) {
        const Sighting sighting = capture_sight(scope, capture, results.items[i]);
        scope_check_memory(scope, ARRAY_PUSH(&variant->results, sighting));
    }
    for (int i = 0; i < variant->witnesses.count && !scope->error; i++) {
        if (!variant->witnesses.items[i].grad_set)
            continue;
        Tensor *grad = variant->witnesses.items[i].handle->grad;
        const Sighting after = capture_sight(scope, capture, grad);
        variant->witnesses.items[i].grad_after = after;
        if (needs_grad(grad) && variant->by_identity)
            obstacle = "leaves a gradient that has a history";
    }
    return obstacle;
}

// Threads that lay out one weight at once each give it a buffer, so the one that was recorded may have been replaced.
static Buffer *recorded_buffer(const Segment *segment, Storage *storage) {
    Buffer *buffer = storage_buffer(storage);
    const Memory *memory = segment_find(segment, buffer);
    for (int i = 0; (!memory || memory->value < 0) && i < segment->used.count; i++) {
        const Memory *other = &segment->memories.items[segment->used.items[i]];
        if (other->port.storage == storage && !other->written) {
            release(buffer);
            return retain(other->port.buffer);
        }
    }
    return buffer;
}

static void describe_cell(const Capture *capture, int number) {
    Cell *cell = &capture->variant->cells.items[number];
    Storage *storage = capture->origins.items[number].storage;
    Buffer *buffer = recorded_buffer(capture->segment, storage);
    const Memory *memory = segment_find(capture->segment, buffer);
    const bool laid_out = !layout_equals(cell->layout, buffer->layout); // as a convolution does with its filters
    cell->layout = buffer->layout;
    cell->value = memory ? memory->value : NO_VALUE;
    if (memory && !cell->is_made) {
        cell->offset = memory->port.offset;
        cell->alignment = (int)((uintptr_t)buffer->data % 16);
        cell->written = memory->written;
        cell->lent = storage->loans > 0;
        cell->movable = true;
        for (int i = 0; i < capture->inputs.count && !laid_out; i++)
            cell->movable &= capture->inputs.items[i]->storage != storage;
    }
    release(buffer);
}

const char *variant_describe_run(Scope *scope, Capture *capture) {
    Variant *variant = capture->variant;
    const Segment *segment = capture->segment;
    int unfound = 0;
    for (int i = 0; i < segment->log.values.count; i++)
        unfound += segment->log.values.items[i].role == ROLE_SLOT;
    for (int i = 0; i < variant->cells.count; i++) {
        describe_cell(capture, i);
        const Cell *cell = &variant->cells.items[i];
        if (cell->value >= 0 && (segment->log.values.items[cell->value].role == ROLE_SLOT) == cell->is_made)
            return "uses memory that it cannot find again";
        unfound -= cell->value >= 0 && !cell->is_made;
    }
    variant->draws = capture->draws.count;
    for (int i = 0; i < segment->numbers.count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&variant->numbers, segment->numbers.items[i]));
    for (int i = 0; i < segment->keys.count; i++) {
        const int number = segment->keys.items[i];
        const RandomNumber random = {number, capture_draw_number(capture, segment->numbers.items[number].integer)};
        scope_check_memory(scope, random.draw < 0 || ARRAY_PUSH(&variant->random_numbers, random));
    }
    return unfound ? "uses memory that it cannot find again" : NULL;
}

bool variant_would_repeat(const Scope *scope, const Variant *variant) {
    const Conditions now =
        conditions_now(scope->context, variant->conditions.key, (int)variant->conditions.input_count);
    return memcmp(&now, &variant->conditions, sizeof now) == 0 && dependencies_hold(variant);
}
