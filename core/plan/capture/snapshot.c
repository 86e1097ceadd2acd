// The host may overwrite an array after a call that reads it has been logged, so that call reads a copy.
#include "core/plan/capture/segment.h"
#include "core/tensor/observer.h"
#include "core/tensor/original.h"

enum { ALIGNMENT = 16 }; // the most that a job says of an address
enum { MOST_SNAPSHOT_BYTES = 512 << 20 };

// The bytes of its buffer that one operand of a job reaches.
static void find_reach(const Submission *submission, int position, int64_t *low, int64_t *high) {
    const Job *job = submission->job;
    int64_t size;
    if (job->map_count) {
        const int count = map_operand_count(job->maps);
        const Map *map = &job->maps[position / count];
        stride_reach(map->rank, map->shape, map->operands[position % count].strides, low, high);
        size = dtype_size(map->operands[position % count].dtype);
    } else {
        const View *view = &job->views[position];
        stride_reach(view->rank, view->shape, view->strides, low, high);
        size = dtype_size(view->dtype);
    }
    *low = submission->bindings[position].arg.integer + *low * size;
    *high = submission->bindings[position].arg.integer + (*high + 1) * size;
}

static bool is_current(const Segment *segment, const LoggedBuffer *memory, int64_t low, int64_t high) {
    const Buffer *buffer = memory->port.buffer;
    if (memory->snapshot < 0 || low < memory->low || high > memory->high || !buffer->device->backend->host_memory)
        return false;
    const char *copy = segment->buffers.items[memory->snapshot].port.buffer->data;
    return memcmp((const char *)buffer->data + low, copy + low + memory->shift, (size_t)(high - low)) == 0;
}

static void copy_now(Scope *scope, Buffer *to, int64_t to_offset, Buffer *from, int64_t from_offset, int64_t bytes) {
    if (from->device->backend->host_memory) {
        memcpy((char *)to->data + to_offset, (const char *)from->data + from_offset, (size_t)bytes);
        return;
    }
    Observer *paused = capture_pause(scope);
    submit_copy(scope, BK_U8, 1, &bytes, &(Placement){to, to_offset, {1}}, &(Placement){from, from_offset, {1}});
    capture_resume(scope, paused);
}

static void take_snapshot(Scope *scope, Segment *segment, int number, int64_t low, int64_t high) {
    Buffer *source = segment->buffers.items[number].port.buffer, *copy = NULL;
    const int64_t lead = (int64_t)(((uintptr_t)source->data + (uintptr_t)low) % ALIGNMENT);
    if (!scope_check(scope, buffer_new(source->device, (size_t)(lead + high - low), (Layout){0}, false, &copy)))
        return;
    copy_now(scope, copy, lead, source, low, high - low);
    const int snapshot = segment_buffer(scope, segment, copy);
    release(copy);
    LoggedBuffer *memory = &segment->buffers.items[number];
    memory->snapshot = snapshot;
    memory->low = low;
    memory->high = high;
    memory->shift = lead - low;
    segment->snapshot_bytes += (size_t)(high - low);
}

bool bind_snapshot(Scope *scope, Segment *segment, const Submission *submission, int position, Binding *binding) {
    const int number = submission->job ? segment_buffer(scope, segment, binding->buffer) : -1;
    if (number < 0 || !scope_check(scope, restore_original(binding->buffer))) // a loan may only be starting
        return false;
    int64_t low, high;
    find_reach(submission, position, &low, &high);
    if (!is_current(segment, &segment->buffers.items[number], low, high)) {
        if (segment->snapshot_bytes + (size_t)(high - low) > MOST_SNAPSHOT_BYTES)
            return false;
        take_snapshot(scope, segment, number, low, high);
    }
    if (scope->error)
        return false;
    const LoggedBuffer *memory = &segment->buffers.items[number];
    binding->buffer = segment->buffers.items[memory->snapshot].port.buffer;
    binding->arg.integer += memory->shift;
    return true;
}
