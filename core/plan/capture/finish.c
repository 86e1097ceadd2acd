// The end of a capture: completing its plan entry.
#include "core/plan/capture/capture.h"

const char *entry_describe_effects(Scope *scope, Capture *capture, Tensors results) {
    PlanEntry *entry = capture->entry;
    const char *obstacle = NULL;
    for (int i = 0; i < results.count && !scope->error; i++) {
        const TensorMeta meta = capture_describe(scope, capture, results.items[i]);
        scope_check_memory(scope, ARRAY_PUSH(&entry->results, meta));
    }
    for (int i = 0; i < entry->guards.count && !scope->error; i++) {
        if (!entry->guards.items[i].grad_set)
            continue;
        Tensor *grad = entry->guards.items[i].handle->grad;
        const TensorMeta after = capture_describe(scope, capture, grad);
        entry->guards.items[i].grad_after = after;
        if (needs_grad(grad) && entry->by_identity)
            obstacle = "leaves a gradient that has a history";
    }
    return obstacle;
}

// Threads that lay out one weight at once each give it a buffer, so the one that was logged may have been replaced.
static Buffer *logged_buffer(const Segment *segment, Storage *storage) {
    Buffer *buffer = storage_buffer(storage);
    const LoggedBuffer *memory = segment_find(segment, buffer);
    for (int i = 0; (!memory || memory->value < 0) && i < segment->used.count; i++) {
        const LoggedBuffer *other = &segment->buffers.items[segment->used.items[i]];
        if (other->port.storage == storage && !other->written) {
            release(buffer);
            return retain(other->port.buffer);
        }
    }
    return buffer;
}

static void describe_storage(const Capture *capture, int number) {
    StorageMeta *meta = &capture->entry->storages.items[number];
    Storage *storage = capture->storages.items[number].storage;
    Buffer *buffer = logged_buffer(capture->segment, storage);
    const LoggedBuffer *memory = segment_find(capture->segment, buffer);
    const bool laid_out = !layout_equals(
        meta->layout, buffer->layout); // the call itself changed the layout, as a convolution does for its filters
    meta->layout = buffer->layout;
    meta->value = memory ? memory->value : NO_VALUE;
    if (memory && !meta->is_made) {
        meta->offset = memory->port.offset;
        meta->alignment = (int)(buffer_address(buffer) % 16);
        meta->written = memory->written;
        meta->lent = storage->loans > 0;
        meta->movable = true;
        for (int i = 0; i < capture->inputs.count && !laid_out; i++)
            meta->movable &= capture->inputs.items[i]->storage != storage;
    }
    release(buffer);
}

const char *entry_describe_run(Scope *scope, Capture *capture) {
    PlanEntry *entry = capture->entry;
    const Segment *segment = capture->segment;
    int unfound = 0;
    for (int i = 0; i < segment->log.values.count; i++)
        unfound += segment->log.values.items[i].role == ROLE_SLOT;
    for (int i = 0; i < entry->storages.count; i++) {
        describe_storage(capture, i);
        const StorageMeta *meta = &entry->storages.items[i];
        if (meta->value >= 0 && (segment->log.values.items[meta->value].role == ROLE_SLOT) == meta->is_made)
            return "uses memory that it cannot find again";
        unfound -= meta->value >= 0 && !meta->is_made;
    }
    entry->draws = capture->draws.count;
    for (int i = 0; i < segment->numbers.count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&entry->numbers, segment->numbers.items[i]));
    for (int i = 0; i < segment->keys.count; i++) {
        const int number = segment->keys.items[i];
        const RandomNumber random = {number, capture_draw_number(capture, segment->numbers.items[number].integer)};
        scope_check_memory(scope, random.draw < 0 || ARRAY_PUSH(&entry->random_numbers, random));
    }
    return unfound ? "uses memory that it cannot find again" : NULL;
}

bool entry_would_repeat(const Scope *scope, const PlanEntry *entry) {
    const Conditions now = conditions_now(scope->context, entry->conditions.key, (int)entry->conditions.input_count);
    return memcmp(&now, &entry->conditions, sizeof now) == 0 && dependencies_hold(entry);
}
