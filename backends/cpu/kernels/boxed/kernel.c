// Cuts the target into patches and blocks of channels. A task takes each vector of its block through a box, and then
// runs the rest of the epilogue on the patch, in place.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/boxed.h"
#include "backends/cpu/kernels/boxed/box.h"
#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/narrow/narrow.h"
#include "backends/cpu/kernels/sliding.h"
#include "base/hash.h"

enum { HEIGHT, WIDTH, AXES };
enum { BOX_BYTES = 26 << 10, BLOCK_BYTES = 256, LEAST_TASK_CYCLES = 5000, LEAST_ROWS = 6 };
enum { LEAST_PIXELS_TO_PACK = 1024 }; // for weights that are packed on every call

typedef struct {
    int64_t source, target, pad; // extents
    int64_t patch, patches;
} Axis;

typedef struct {
    Kernel base;
    WindowShape shape;
    WindowKernel slide;
    Axis axes[AXES];
    DType source_type, target_type;
    int32_t zero_point;
    bool flips; // the filters, for a data gradient
    int threads;
    int64_t images, channels, blocks, parts;
    Fusion *epilogue;
    bool is_affine; // the epilogue starts with what a BoxFinish does
    size_t epilogue_at, filters_at, boxes_at, box_bytes;
} Boxed;

typedef struct {
    const Boxed *self;
    const Launch *launch;
    const vec *filters;
    const FusionRun *epilogue;
    Scratch boxes;
} Call;

typedef struct {
    int64_t image, first[AXES], count[AXES]; // of its targets
    int64_t tiles;                           // across
} Patch;

static int64_t filter_length(const WindowShape *shape) {
    return shape->size * window_steps(shape->kind, shape->size) + 1;
}

static int64_t box_rows(const WindowShape *shape, int64_t rows) {
    return (round_up(rows, TILE_ROWS) - 1) * shape->stride + shape->size;
}

static int64_t box_columns(const WindowShape *shape, int64_t tiles) {
    const int last = step_offset(shape->kind, shape->size, window_steps(shape->kind, shape->size) - 1);
    return (tiles * shape->tile_width - 1) * shape->stride + last + pixels_in_word(shape->kind);
}

// ---- Packing ----

static float weight_at(const Boxed *self, const void *weights, int64_t channel, int tap) {
    const int taps = self->shape.size * self->shape.size;
    const int64_t index = channel * taps + (self->flips ? taps - 1 - tap : tap);
    return self->source_type == BK_BF16 ? bf16_to_float(((const uint16_t *)weights)[index])
                                        : (float)((const int8_t *)weights)[index];
}

// The two pairs of bf16 that overlap take half of their common tap each.
static uint32_t filter_word(const WindowShape *shape, const float *row, int step) {
    const int first = step_offset(shape->kind, shape->size, step);
    uint32_t word = 0;
    for (int i = 0; i < pixels_in_word(shape->kind) && first + i < shape->size; i++) {
        const float weight = row[first + i];
        if (shape->kind == WORD_BYTES)
            word |= (uint32_t)(uint8_t)(int8_t)weight << 8 * i;
        else
            word |= (uint32_t)float_to_bf16(first + i == shape->size - 2 ? weight / 2 : weight) << 16 * i;
    }
    return word;
}

static bk_error *pack(const Kernel *kernel, const void *weights, void *packed) {
    const Boxed *self = (const Boxed *)kernel;
    const WindowShape *shape = &self->shape;
    for (int64_t lane = 0; lane < round_up(self->channels, LANES); lane++) {
        const int64_t channel = vector_start(self->channels, lane / LANES) + lane % LANES;
        uint32_t *to = (uint32_t *)packed + lane / LANES * filter_length(shape) * LANES + lane % LANES;
        float total = 0, row[MAX_WINDOW];
        for (int line = 0; line < shape->size; line++) {
            for (int i = 0; i < shape->size; i++)
                total += row[i] = weight_at(self, weights, channel, line * shape->size + i);
            for (int step = 0; step < window_steps(shape->kind, shape->size); step++, to += LANES)
                *to = filter_word(shape, row, step);
        }
        *to = shape->kind == WORD_BYTES ? (uint32_t)(-self->zero_point * (int32_t)total) : 0;
    }
    return NULL;
}

// ---- Running ----

static BoxFinish finish_of(const Call *call, int64_t channel) {
    const Boxed *self = call->self;
    const Simple none = {0}, *simple = self->is_affine ? &call->epilogue->simple : &none;
    return (BoxFinish){.dtype = self->target_type,
                       .on_twins = self->shape.on_twins,
                       .pixel_bytes = self->channels * dtype_size(self->target_type),
                       .scale = simple->scale ? vec_load(simple->scale + channel) : vec_splat(1),
                       .bias = simple->bias ? vec_load(simple->bias + channel) : (vec){0},
                       .low = vec_splat(simple->clips ? simple->low : -INFINITY),
                       .high = vec_splat(simple->clips ? simple->high : INFINITY)};
}

static int64_t target_pixel(const Boxed *self, const Patch *patch, int64_t row) {
    return (patch->image * self->axes[HEIGHT].target + patch->first[HEIGHT] + row) * self->axes[WIDTH].target +
           patch->first[WIDTH];
}

static char *target_at(const Call *call, int64_t pixel, int64_t channel) {
    return (char *)call->launch->args[2].pointer +
           (pixel * call->self->channels + channel) * dtype_size(call->self->target_type);
}

// The vectors from `first` to `end`.
static void convolve_patch(const Call *call, const Patch *patch, int64_t first, int64_t end, vec *box) {
    const Boxed *self = call->self;
    const WindowShape *shape = &self->shape;
    const Axis *down = &self->axes[HEIGHT], *across = &self->axes[WIDTH];
    const int64_t size = dtype_size(self->source_type), columns = box_columns(shape, patch->tiles);
    const int64_t top = patch->first[HEIGHT] * shape->stride - down->pad, rows = box_rows(shape, patch->count[HEIGHT]);
    const int64_t left = patch->first[WIDTH] * shape->stride - across->pad;
    BoxRow row = {shape->kind, self->zero_point, self->channels * size, .before = columns};
    for (int64_t i = 0; i < rows; i++)
        if (top + i < 0 || top + i >= down->source)
            stage_box_row(&row, box + i * BOX_PITCH, NULL);
    row.before = MIN(MAX(-left, 0), columns);
    row.inside = MAX(MIN(across->source - left, columns) - row.before, 0);
    row.after = columns - row.before - row.inside;
    const int64_t corner = (patch->image * down->source + top) * across->source + left + row.before;

    vec sums[TILE_ROWS * MAX_PATCH_WIDTH];
    for (int64_t vector = first; vector < end; vector++) {
        const int64_t channel = vector_start(self->channels, vector);
        const char *source = (const char *)call->launch->args[0].pointer + channel * size;
        const BoxFinish finish = finish_of(call, channel);
        // Staging keeps a tile ahead, so that its loads overlap the arithmetic.
        for (int64_t line = 0, staged = MAX(-top, 0); line < patch->count[HEIGHT]; line += TILE_ROWS) {
            const int64_t needed = MIN(MIN(box_rows(shape, line + 2 * (int64_t)TILE_ROWS), rows), down->source - top);
            for (; staged < needed; staged++)
                stage_box_row(&row, box + staged * BOX_PITCH,
                              source + (corner + staged * across->source) * row.pixel_bytes);
            self->slide(shape, box + line * shape->stride * BOX_PITCH, call->filters + vector * filter_length(shape),
                        sums, patch->tiles);
            for (int64_t i = 0; i < MIN(TILE_ROWS, patch->count[HEIGHT] - line); i++)
                finish_box_row(&finish, target_at(call, target_pixel(self, patch, line + i), channel),
                               sums + i * MAX_PATCH_WIDTH, patch->count[WIDTH]);
        }
    }
}

static void finish_patch(const Call *call, const Patch *patch, Tile tile) {
    const Boxed *self = call->self;
    const int64_t together = self->axes[WIDTH].patches == 1 ? patch->count[HEIGHT] : 1;
    tile.stride = self->channels;
    tile.rows = together * patch->count[WIDTH];
    for (int64_t line = 0; line < patch->count[HEIGHT]; line += together) {
        tile.row = target_pixel(self, patch, line);
        tile.data = (real *)target_at(call, tile.row, tile.channel);
        (self->is_affine ? fusion_rest : fusion_tile)(call->epilogue, &tile);
    }
}

static Patch patch_at(const Boxed *self, int64_t index) {
    Patch patch;
    for (int i = WIDTH; i >= HEIGHT; index /= self->axes[i--].patches) {
        const Axis *axis = &self->axes[i];
        patch.first[i] = index % axis->patches * axis->patch;
        patch.count[i] = MIN(axis->patch, axis->target - patch.first[i]);
    }
    patch.image = index;
    patch.tiles = divide_up(patch.count[WIDTH], self->shape.tile_width);
    return patch;
}

static int64_t patch_count(const Boxed *self) {
    return self->images * self->axes[HEIGHT].patches * self->axes[WIDTH].patches;
}

static void run_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const Boxed *self = call->self;
    const int64_t part = task / self->blocks, block = task % self->blocks, whole = self->channels / LANES;
    const int64_t first = part_start(whole, self->blocks, block);
    const int64_t end =
        block + 1 < self->blocks ? part_start(whole, self->blocks, block + 1) : divide_up(self->channels, LANES);
    const Tile tile = {
        .channel = first * LANES, .channels = MIN(end * LANES, self->channels) - first * LANES, .slot = part};
    vec *box = (vec *)scratch_of_worker(call->boxes, worker);
    const int64_t last = part_start(patch_count(self), self->parts, part + 1);
    for (int64_t index = part_start(patch_count(self), self->parts, part); index < last; index++) {
        const Patch patch = patch_at(self, index);
        convolve_patch(call, &patch, first, end, box);
        if (call->epilogue && (!self->is_affine || call->epilogue->has_rest))
            finish_patch(call, &patch, tile);
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Boxed *self = (const Boxed *)kernel;
    char *workspace = launch->workspace;
    Call call = {self, launch, launch->packed,
                 fusion_begin(self->epilogue, launch->args, workspace + self->epilogue_at)};
    if (!kernel->packed_bytes) {
        TRY(pack(kernel, launch->args[1].pointer, workspace + self->filters_at));
        call.filters = (const vec *)(workspace + self->filters_at);
    }
    call.boxes = scratch_borrow(self->threads, self->box_bytes, workspace + self->boxes_at);
    parallel_for(self->threads, self->parts * self->blocks, run_task, &call);
    scratch_return(call.boxes);
    fusion_end(call.epilogue);
    return NULL;
}

// ---- Planning ----

static bool suits(const Job *job) {
    const View *x = &job->views[0], *y = &job->views[2];
    const Window *window = &job->window;
    const int64_t size = window->size[0], stride = window->stride[0];
    if (job->kind == JOB_CONV_WEIGHT_GRAD || job_has_prologue(job) || x->rank != 4 || x->shape[1] < LANES ||
        !is_channels_last(x))
        return false;
    const bool has_types = y->dtype == x->dtype || (x->dtype == BK_BF16 && y->dtype == BK_F32);
    // A smaller window reads each pixel too few times to repay the box.
    const bool is_usual = (size == LEAST_WINDOW || size == MAX_WINDOW) && size == window->size[1] &&
                          stride == window->stride[1] && stride <= (job->kind == JOB_CONV ? 2 : 1) &&
                          window->dilation[0] == 1 && window->dilation[1] == 1;
    const bool repays_packing =
        job->constant_weights || y->shape[0] * y->shape[2] * y->shape[3] >= LEAST_PIXELS_TO_PACK;
    const Microkernel *narrow = vector_microkernel_for(x->dtype);
    return has_types && is_usual && repays_packing && narrow && packed_size(narrow) == dtype_size(x->dtype);
}

static WindowShape shape_of(const Job *job) {
    const int64_t width = job->views[2].shape[3];
    return (WindowShape){.kind = job->views[0].dtype == BK_U8 ? WORD_BYTES : WORD_BF16,
                         .size = (int)job->window.size[0],
                         .stride = (int)job->window.stride[0],
                         .tile_width =
                             round_up(width, NARROW_TILE) < round_up(width, WIDE_TILE) ? NARROW_TILE : WIDE_TILE,
                         .on_twins = cpu_extensions() & EXTENSION_TWINS};
}

static void cut_axis(Axis *axis, int64_t most, int64_t unit) {
    axis->patch = round_up(divide_up(axis->target, divide_up(axis->target, most)), unit);
    axis->patches = divide_up(axis->target, axis->patch);
}

static void cut(Boxed *self, int threads) {
    enum { VECTOR_OVERHEAD = 5 }; // cycles to stage and finish
    const WindowShape *shape = &self->shape;
    Axis *down = &self->axes[HEIGHT], *across = &self->axes[WIDTH];
    cut_axis(across, (int64_t)MAX_PATCH_WIDTH / shape->stride / WIDE_TILE * shape->tile_width, shape->tile_width);
    const int64_t rows = BOX_BYTES / VEC_BYTES / box_columns(shape, across->patch / shape->tile_width);
    cut_axis(down, MAX(((rows - shape->size) / shape->stride + 1) / TILE_ROWS, 1) * TILE_ROWS, TILE_ROWS);

    const int64_t vectors = self->channels / LANES, pixels = self->images * down->target * across->target;
    const Spread spread =
        spread_work(threads, pixels * vectors * (VECTOR_OVERHEAD + filter_length(shape) / 2), LEAST_TASK_CYCLES);
    self->threads = spread.threads;
    // Threads share the rows where they can, as they did in the kernel before. Else they share the channels.
    const int64_t sharers = divide_up(spread.threads, self->images);
    const bool shares_rows = down->target >= LEAST_ROWS * sharers;
    if (shares_rows && down->patches % sharers) {
        down->patch = divide_up(down->target, round_up(down->patches, sharers));
        down->patches = divide_up(down->target, down->patch);
    }
    self->parts = MIN(patch_count(self), shares_rows ? spread.tasks : self->images);
    self->blocks = divide_up(self->channels * dtype_size(self->source_type), BLOCK_BYTES);
    self->blocks = MIN(round_up(self->blocks, shares_rows ? 1 : sharers), vectors);
}

// An epilogue that does not start with what a BoxFinish does runs on floats as they are stored. Bytes have lost too
// much.
static bk_error *plan_epilogue(Boxed *self, const Job *job, bool *is_taken) {
    const bool has_bytes = self->source_type == BK_U8;
    TRY(fusion_new_typed(job, EPILOGUE, self->parts, has_bytes ? BK_I32 : BK_F32, true, &self->epilogue));
    self->is_affine = fusion_is_affine(self->epilogue);
    *is_taken = self->is_affine || !has_bytes;
    if (self->is_affine || has_bytes)
        return NULL;
    fusion_free(self->epilogue);
    return fusion_new_typed(job, EPILOGUE, self->parts, self->target_type, false, &self->epilogue);
}

static void lay_out(Boxed *self, const Job *job) {
    Kernel *base = &self->base;
    const size_t filter_bytes = (size_t)(divide_up(self->channels, LANES) * filter_length(&self->shape)) * sizeof(vec);
    self->box_bytes = (size_t)(box_rows(&self->shape, self->axes[HEIGHT].patch) * BOX_PITCH) * sizeof(vec);
    self->epilogue_at = reserve_bytes(&base->workspace_bytes, fusion_workspace_bytes(self->epilogue));
    self->boxes_at = reserve_bytes(&base->workspace_bytes, (size_t)self->threads * self->box_bytes);
    self->filters_at = reserve_bytes(&base->workspace_bytes, job->constant_weights ? 0 : filter_bytes);
    if (job->constant_weights) {
        const int64_t facts[] = {LANES, self->shape.kind, self->flips, self->zero_point};
        base->pack = pack;
        base->packed_bytes = filter_bytes;
        base->packing = hash_bytes(facts, sizeof facts, hash_bytes("boxed", sizeof "boxed", 0));
    }
    base->run = run;
    (void)snprintf(base->algorithm, sizeof base->algorithm, "%s depthwise, boxes of %dx%d",
                   microkernel_for(self->source_type)->name, (int)self->axes[HEIGHT].patch,
                   (int)self->axes[WIDTH].patch);
}

static void destroy(void *object) {
    fusion_free(((Boxed *)object)->epilogue);
    free(object);
}

bk_error *prepare_boxed(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    if (!suits(job))
        return NULL;
    Boxed *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    const View *x = &job->views[0], *y = &job->views[2];
    self->shape = shape_of(job);
    self->slide = window_kernel(&self->shape);
    self->source_type = x->dtype;
    self->target_type = y->dtype;
    self->zero_point = job->zero_point;
    self->flips = job->kind == JOB_CONV_DATA_GRAD;
    self->images = x->shape[0];
    self->channels = x->shape[1];
    for (int i = 0; i < AXES; i++) {
        const int64_t pad = job->window.pad_before[i];
        self->axes[i] = (Axis){x->shape[2 + i], y->shape[2 + i], self->flips ? self->shape.size - 1 - pad : pad};
    }
    cut(self, job->modes.threads);
    bool is_taken = false;
    bk_error *error = plan_epilogue(self, job, &is_taken);
    if (error || !is_taken) {
        release(self);
        return error;
    }
    lay_out(self, job);
    *kernel = &self->base;
    return NULL;
}
