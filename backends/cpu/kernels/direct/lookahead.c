#include "backends/cpu/kernels/direct/lookahead.h"

#include "backends/cpu/kernels/direct/costs.h"

ViewMemory memory_behind(const Job *job, int view) {
    const Map *offer = offer_of(job, view);
    ViewMemory memory = {
        .count = view == EPILOGUE || !offer, .args = {view}, .sizes = {dtype_size(job->views[view].dtype)}};
    for (int i = 0; i < map_operand_count(offer) && memory.count < COUNT_OF(memory.args); i++) {
        const Operand *operand = &offer->operands[i];
        const bool is_view = i == offer->input_count || (view == EPILOGUE && i == 0);
        if (!is_view && operand->kind == OPERAND_MEMORY && operand->strides[0] == offer->shape[1]) {
            memory.args[memory.count] = job_offer_args(job, view) + i;
            memory.sizes[memory.count++] = dtype_size(operand->dtype);
        }
    }
    return memory;
}

static void add_ranges(const ViewMemory *memory, const Arg *args, int64_t begin, int64_t end, Streams *streams) {
    if (begin >= end || (end - begin) * memory->sizes[0] > CACHE_BUDGET)
        return;
    for (int half = 0; half <= (memory->partner != 0); half++)
        for (int i = 0; i < memory->count && streams->count < MAX_STREAMS; i++) {
            const char *first = args[memory->args[i]].pointer;
            streams->ranges[streams->count++] =
                (Stream){first + (begin + half * memory->partner) * memory->sizes[i], (end - begin) * memory->sizes[i]};
        }
}

// The offset of the last source position that a block reads.
static int64_t source_reach(const Gather *gather, int64_t index) {
    const Problem *problem = &gather->problem;
    const Block block = gather_block(gather, index);
    int64_t offset = 0;
    for (int i = 0; i < problem->rank; i++) {
        const GatherAxis *own = &gather->axes[i];
        const int64_t last = (block.origin[i] + own->block - 1) * own->step + own->last;
        offset += MAX(0, MIN(last, problem->axes[i].source - 1)) * problem->axes[i].source_stride;
    }
    return offset;
}

void look_at_source(const Gather *gather, int64_t next, const ViewMemory *memory, const Arg *args, Streams *streams) {
    const Problem *problem = &gather->problem;
    const Axis *last = &problem->axes[problem->rank - 1];
    const int64_t channels = problem->groups * problem->source_channels;
    const bool skips = !problem->transposed && last->stride > last->size;
    if (next < gather->blocks && !problem->stacked_groups && !skips && last->source_stride == channels)
        add_ranges(memory, args, source_reach(gather, next - 1) + channels, source_reach(gather, next) + channels,
                   streams);
}

void look_at_target(const Gather *gather, int64_t next, const ViewMemory *memory, const Arg *args, Streams *streams) {
    const Problem *problem = &gather->problem;
    if (next >= gather->blocks || problem->stacked_groups)
        return;
    const int64_t end = next + 1 < gather->blocks ? gather_block(gather, next + 1).target_row : problem->positions;
    add_ranges(memory, args, gather_block(gather, next).target_row * problem->target_stride,
               end * problem->target_stride, streams);
}
