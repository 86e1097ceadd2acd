// The walk that depthwise convolution and max pooling share.
//
// A window gathers from a *source* image for each pixel of a *target* image. A task takes a block of channels and
// walks down patches that are narrow enough for the rows under the window to stay in cache. It hands one
// line of the patch at a time to the operation. A source with a prologue is computed into a ring of rows.
#pragma once

#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/sliding.h"

#define walk_new VARIANT(walk_new)
#define walk_begin VARIANT(walk_begin)
#define walk_end VARIANT(walk_end)
#define walk_task VARIANT(walk_task)

enum { DEPTH, HEIGHT, WIDTH, AXES };
enum { MAX_AHEAD = 12 };

// The targets along one axis that have the same taps. A gradient has one phase for each step of the stride, and
// all else has one. Target number j of phase p is at p + j * phases, and reads first + j * step + t * tap_step with
// the tap numbered number + t * number_step, for each t below `taps`.
typedef struct {
    int64_t first, step, taps, tap_step, number, number_step;
} Phase;

typedef struct {
    int64_t sources, targets, size; // extents
    int64_t phase_count;
    Phase *phases;
} Axis;

typedef struct {
    const real *at;
    int64_t pixel;  // the number of `at`'s pixel in the source view
    int64_t number; // of the window's first tap in this row
} SourceRow;

// Some targets of one phase along the width. Pointers are at the block's first channel, and strides in elements.
typedef struct {
    const SourceRow *rows; // those under the window that are not padding
    int64_t row_count, source_stride;
    Phase phase;   // with `first` for this line's first target, from the rows' `at`
    int64_t width; // sources outside 0 to `width` are padding
    real *target;
    int64_t target_stride, count;
    int64_t pixel, pixel_step; // the targets' numbers in their view
    int64_t channel, channels;
    // Memory that later lines need, in runs as long as this line's targets would be if they were dense. The operation
    // prefetches them as it goes, because the processor does not follow a walk.
    OfferStream *ahead;
    int ahead_count;
} Line;

typedef struct Walk Walk;
typedef struct WalkRun WalkRun;

typedef struct {
    bool transposed;       // the source is on the side of the window's output
    int source, target;    // views
    bool reads_target;     // a weight gradient has no image to write
    bool applies_simple;   // the operation applies a simple epilogue itself
    int64_t vector_cycles; // for each vector of the target
    size_t kernel_bytes;
} WalkRequest;

struct Walk {
    Kernel base;
    WalkRequest request;
    Axis axes[AXES];
    int threads;
    int64_t images, channels, taps;
    int64_t blocks, block_channels; // the last block takes what is left, and at least a vector if there is one
    int64_t patches, patch_targets; // across the width, in targets of each phase
    int64_t bands, parts;           // bands cut the height; a part is a run of the patches of all bands
    int64_t ring_rows, ring_pixels, ring_stride, finished_lines;
    int64_t lines_ahead; // how far to prefetch, or 0
    Fusion *offers[EPILOGUE + 1];
    size_t offers_at[EPILOGUE + 1];
    size_t workers_at, worker_bytes, rows_at, tags_at, ring_at, line_at;
    bool converts_target; // so its lines are made at `line_at`
};

struct WalkRun {
    const Walk *walk;
    const Launch *launch;
    const FusionRun *offers[EPILOGUE + 1];
    Scratch scratch;
};

typedef void (*LineOperation)(const Line *line, void *context);

// Makes a kernel of `kernel_bytes` that starts with a Walk, or none if the job does not suit. The operation fills in
// `run`, and may reserve more workspace.
bk_error *walk_new(const Job *job, const WalkRequest *request, Walk **walk);

WalkRun walk_begin(const Walk *walk, const Launch *launch);
void walk_end(const WalkRun *run); // after all tasks

// There are `parts * blocks` tasks, with the block counting fastest.
void walk_task(const WalkRun *run, int64_t task, int worker, LineOperation operation, void *context);

static inline int64_t block_width(const Walk *walk, int64_t block) {
    return block == walk->blocks - 1 ? walk->channels - block * walk->block_channels : walk->block_channels;
}

// `count` elements, from `offset` on in each run.
ALWAYS_INLINE void fetch_ahead(const Line *line, int64_t offset, int64_t count) {
    for (int i = 0; i < line->ahead_count; i++) {
        const int64_t size = line->ahead[i].size;
        const char *at = line->ahead[i].at + offset * size;
        _Pragma("GCC unroll 8") for (int64_t done = 0; done < count * size; done += CACHE_LINE)
            __builtin_prefetch(at + done, 0, 2);
    }
}
