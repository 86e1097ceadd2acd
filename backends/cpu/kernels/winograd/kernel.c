// The kernel: folds the job if that pays, runs its scheme, and computes directly what the transforms would spoil.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/winograd.h"
#include "backends/cpu/kernels/winograd/fold.h"
#include "backends/cpu/kernels/winograd/redo.h"
#include "backends/cpu/widened.h"
#include "base/hash.h"

enum { OFFERS = 3, RESULT = 2, MOST_ARGS = JOB_MAX_VIEWS + OFFERS * MAP_MAX_OPERANDS };

typedef struct {
    Kernel kernel;
    Fold fold;
    Scheme scheme;
    int folded_view; // -1 if none
    DType weight_type;
    Kernel *direct;
    Fusion *fusions[OFFERS];
    // In the workspace.
    size_t fusion_offsets[OFFERS], image_offset, filters_offset, staging_offset, marks_offset, scheme_offset;
    bool converts_result, keeps_result; // the latter: whole in the workspace, since its tiles overlap
    bool in_halves[OFFERS];             // the transforms convert this view themselves
    size_t result_offset;
    int64_t packed_count;   // the scheme's. The folded filters follow
    size_t unpacked_offset; // after the direct kernel's workspace
    int arg_count;
} Winograd;

static void destroy(void *object) {
    Winograd *self = object;
    release(self->direct);
    for (int i = 0; i < OFFERS; i++)
        fusion_free(self->fusions[i]);
    free(self);
}

static const ObjectKind winograd_kind = {"kernel", destroy};

// ---- Running ----

static real *in_workspace(const Launch *launch, size_t offset) { return (real *)((char *)launch->workspace + offset); }

static bk_error *pack(const Kernel *kernel, const void *weights, void *packed) {
    const Winograd *self = (const Winograd *)kernel;
    Weights filters = {(void *)weights, self->weight_type};
    if (self->folded_view >= 0) {
        real *folded = (real *)packed + self->packed_count;
        fold_filters(&self->fold, filters, folded);
        filters = (Weights){folded, REAL_DTYPE};
    }
    pack_filters(&self->scheme, filters, packed);
    return NULL;
}

static void unpack(const Kernel *kernel, const void *packed, void *weights) {
    unpack_filters(&((const Winograd *)kernel)->scheme, packed, weights);
}

static Source source_of(const Winograd *self, const Launch *launch, const FusionRun *const *offers, int view) {
    const Source source = {launch->args[view].pointer, offers[view], in_workspace(launch, self->staging_offset),
                           self->in_halves[view] ? launch->args[view].pointer : NULL};
    if (view != self->folded_view)
        return source;
    fold_image(&self->fold, &source, in_workspace(launch, self->image_offset));
    return (Source){in_workspace(launch, self->image_offset)};
}

static Mark *clear_marks(const Winograd *self, const Launch *launch) {
    return memset(in_workspace(launch, self->marks_offset), 0, (size_t)mark_count(&self->scheme) * sizeof(Mark));
}

static bool convolve(const Winograd *self, const Launch *launch, const FusionRun *const *offers) {
    real *view = self->keeps_result      ? in_workspace(launch, self->result_offset)
                 : self->converts_result ? NULL
                                         : launch->args[RESULT].pointer;
    const Sink result = {view, offers[EPILOGUE], fusion_is_simple(self->fusions[EPILOGUE]),
                         .halves = self->in_halves[RESULT] ? launch->args[RESULT].pointer : NULL};
    Operands operands = {.input = source_of(self, launch, offers, 0),
                         .output =
                             self->folded_view == RESULT ? (Sink){in_workspace(launch, self->image_offset)} : result,
                         .weights = {self->kernel.packed_suffices ? NULL : launch->args[1].pointer, self->weight_type},
                         .packed = self->scheme.constant_weights ? launch->packed : NULL,
                         .workspace = in_workspace(launch, self->scheme_offset),
                         .marks = clear_marks(self, launch)};
    if (self->folded_view >= 0 && operands.packed) {
        operands.weights = (Weights){(real *)operands.packed + self->packed_count, REAL_DTYPE};
    } else if (self->folded_view >= 0) {
        fold_filters(&self->fold, operands.weights, in_workspace(launch, self->filters_offset));
        operands.weights = (Weights){in_workspace(launch, self->filters_offset), REAL_DTYPE};
    }
    if (!run_convolution(&self->scheme, &operands) || !redo_tiles(&self->scheme, &operands))
        return false;
    if (self->folded_view == RESULT)
        unfold_image(&self->fold, operands.output.view, &result);
    return true;
}

static bool find_weight_grad(const Winograd *self, const Launch *launch, const FusionRun *const *offers) {
    const Weights result = {launch->args[RESULT].pointer, self->weight_type},
                  folded = {in_workspace(launch, self->filters_offset), REAL_DTYPE};
    const Operands operands = {.input = source_of(self, launch, offers, 1),
                               .other = source_of(self, launch, offers, 0),
                               .weights = self->folded_view >= 0 ? folded : result,
                               .workspace = in_workspace(launch, self->scheme_offset),
                               .marks = clear_marks(self, launch)};
    if (!run_weight_grad(&self->scheme, &operands) || !redo_taps(&self->scheme, &operands))
        return false;
    if (self->folded_view >= 0)
        unfold_filters(&self->fold, folded.data, result);
    return true;
}

static bk_error *run_directly(const Winograd *self, const Launch *launch) {
    Arg args[MOST_ARGS];
    memcpy(args, launch->args, (size_t)self->arg_count * sizeof *args);
    if (self->kernel.packed_suffices) {
        args[1].pointer = in_workspace(launch, self->unpacked_offset);
        unpack(&self->kernel, launch->packed, args[1].pointer);
    }
    return self->direct->run(self->direct, &(Launch){.args = args, .workspace = launch->workspace});
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Winograd *self = (const Winograd *)kernel;
    const FusionRun *offers[OFFERS];
    for (int i = 0; i < OFFERS; i++)
        offers[i] = fusion_begin(self->fusions[i], launch->args, in_workspace(launch, self->fusion_offsets[i]));
    // The transforms spread a NaN over its tile and make NaN of infinities, but cannot hide either.
    if (!(self->scheme.kind == JOB_CONV_WEIGHT_GRAD ? find_weight_grad : convolve)(self, launch, offers))
        return run_directly(self, launch);
    fusion_end(offers[EPILOGUE]);
    return NULL;
}

// ---- Preparing ----

// What folding costs, in cycles.
enum { FOLD_START = 8000, FOLD_RUN = 2, FOLD_IMAGE_VECTOR = 6, FOLD_STRIDED_ELEMENT = 2, FOLD_FILTER_VECTOR = 8 };
#define FOLD_CYCLES_PER_BYTE 0.4 // the folded image leaves the cache, and often for another core

static double fold_cycles(const Fold *fold, const Scheme *scheme) {
    if (fold->side == FOLD_NOTHING)
        return 0;
    const double channels = (double)fold->channels, inputs = (double)fold->inputs;
    const int lanes = LANES;
    const double piece =
        fold->channel_stride == 1 ? FOLD_RUN + FOLD_IMAGE_VECTOR * channels / lanes : FOLD_STRIDED_ELEMENT * channels;
    const double image = (double)fold->image_count / channels * piece;
    const double filters = scheme->constant_weights
                               ? 0
                               : (double)fold->filter_count / inputs * (FOLD_RUN + FOLD_FILTER_VECTOR * inputs / lanes);
    return FOLD_START +
           (image + filters + FOLD_CYCLES_PER_BYTE * (double)fold->image_count * sizeof(real)) / fold->threads;
}

static bool choose(const Job *job, double cycles, Fold *best_fold, Scheme *best) {
    static const struct {
        FoldSide side;
        int most_taps;
    } ways[] = {{FOLD_NOTHING, SHORT_LINE},
                {FOLD_X, SHORT_LINE},
                {FOLD_X, 3},
                {FOLD_Y, 3},
                {FOLD_X, 4},
                {FOLD_Y, 4},
                {FOLD_X, 5},
                {FOLD_Y, 5}};
    bool found = false;
    int64_t earlier_pieces[FOLD_Y + 1] = {0};
    for (int i = 0; i < COUNT_OF(ways); i++) {
        Fold fold;
        Scheme scheme;
        if (!plan_fold(job, ways[i].side, ways[i].most_taps, &fold, &scheme) ||
            fold.pieces == earlier_pieces[fold.side])
            continue;
        earlier_pieces[fold.side] = fold.pieces;
        const double folding = fold_cycles(&fold, &scheme);
        scheme.cycles = cycles - folding;
        if (choose_scheme(&scheme)) {
            cycles = scheme.cycles + folding;
            *best_fold = fold;
            *best = scheme;
            found = true;
        }
    }
    return found;
}

static int folded_view_of(JobKind kind, FoldSide side) {
    if (side == FOLD_NOTHING)
        return -1;
    if (kind == JOB_CONV_WEIGHT_GRAD)
        return side == FOLD_X ? 1 : 0;
    return (kind == JOB_CONV) == (side == FOLD_X) ? 0 : RESULT;
}

static void name_algorithm(Winograd *self, int rank) {
    char tiles[8] = "", taps[8] = "";
    for (size_t i = 0; i < (size_t)rank; i++) {
        const Axis *axis = &self->scheme.axes[AXES - rank + i];
        tiles[2 * i] = (char)('0' + axis->tile);
        taps[2 * i] = (char)('0' + axis->taps);
        tiles[2 * i + 1] = taps[2 * i + 1] = i + 1 < (size_t)rank ? 'x' : '\0';
    }
    snprintf(self->kernel.algorithm, sizeof self->kernel.algorithm, "winograd F(%s, %s)%s%s", tiles, taps,
             self->scheme.spreads ? " spread" : "", self->folded_view >= 0 ? " folded" : "");
}

// What decides the packed form, beside the view of the weights.
static uint64_t packing_of(const Winograd *self) {
    const Scheme *scheme = &self->scheme;
    int64_t facts[5 + 4 * AXES] = {2 * scheme->kind + scheme->spreads, self->fold.side, scheme->inputs.block,
                                   scheme->outputs.block, scheme->whole_filters};
    for (int64_t i = 0; i < AXES; i++) {
        const FoldAxis *fold = &self->fold.axes[i];
        const int64_t axis[] = {scheme->whole_filters ? scheme->axes[i].tile : 0, fold->pieces, fold->stride,
                                fold->lead};
        memcpy(facts + 5 + 4 * i, axis, sizeof axis);
    }
    return hash_bytes(facts, sizeof facts, hash_bytes("winograd", 8, VEC_BYTES));
}

static bk_error *make_fusion(Winograd *self, const Job *job, int offer, int64_t slots) {
    const View *view = view_of_offer(job, offer);
    const bool is_bf16 = is_converted(job, offer) && view->dtype == BK_BF16 && converts_in_registers(view->shape[1]);
    if (offer == EPILOGUE && is_bf16 && !self->keeps_result) {
        TRY(fusion_new_typed(job, offer, slots, REAL_DTYPE, true, &self->fusions[offer]));
        self->in_halves[offer] = fusion_is_simple(self->fusions[offer]);
        return NULL;
    }
    self->in_halves[offer] = offer != EPILOGUE && is_bf16 && !job->prologues[offer];
    return fusion_new(job, offer, slots, &self->fusions[offer]);
}

static bk_error *complete(Winograd *self, const Job *job) {
    const Scheme *scheme = &self->scheme;
    const Fold *fold = &self->fold;
    const bool gradient = job->kind == JOB_CONV_WEIGHT_GRAD,
               has_prologue = is_computed(job, 0) || is_computed(job, 1) || (!gradient && is_converted(job, EPILOGUE));
    self->folded_view = folded_view_of(job->kind, fold->side);
    const Memory memory = (gradient ? weight_grad_memory : convolution_memory)(scheme, has_prologue);
    const int64_t slots = self->folded_view == RESULT ? fold_slots(fold) : scheme->tile_parts;
    self->converts_result = !gradient && is_converted(job, EPILOGUE);
    self->keeps_result = self->converts_result && (scheme->spreads || self->folded_view == RESULT);
    size_t bytes = 0;
    for (int i = 0; i < OFFERS; i++) {
        if (i != EPILOGUE || !gradient)
            TRY(make_fusion(self, job, i, slots));
        self->fusion_offsets[i] = reserve_bytes(&bytes, fusion_workspace_bytes(self->fusions[i]));
    }
    const int64_t staging = has_prologue && self->folded_view >= 0 ? fold->threads * fold_staging_count(fold) : 0;
    self->staging_offset = reserve_bytes(&bytes, staging * sizeof(real));
    self->image_offset = reserve_bytes(&bytes, (fold->image_count + FEW_CHANNELS) * sizeof(real));
    self->filters_offset = reserve_bytes(&bytes, memory.packed ? 0 : fold->filter_count * sizeof(real));
    const View *result = &job->views[RESULT];
    self->result_offset =
        reserve_bytes(&bytes, self->keeps_result ? shape_product(result->shape, result->rank) * sizeof(real) : 0);
    self->marks_offset = reserve_bytes(&bytes, mark_count(scheme) * sizeof(Mark));
    const int64_t redo = (gradient ? redo_taps_workspace : redo_tiles_workspace)(scheme);
    self->scheme_offset = reserve_bytes(&bytes, MAX(memory.workspace, redo) * sizeof(real));
    size_t direct_bytes = self->direct->workspace_bytes;
    if (memory.packed && job->kind == JOB_CONV && !scheme->whole_filters && self->folded_view < 0 &&
        !is_half(self->weight_type)) {
        self->kernel.packed_suffices = true;
        self->kernel.unpack = unpack;
        self->unpacked_offset = reserve_bytes(&direct_bytes, (size_t)view_bytes(&job->views[1]));
    }
    self->kernel.workspace_bytes = MAX(bytes, direct_bytes);
    self->arg_count = job_arg_count(job);
    self->kernel.run = run;
    if (memory.packed) {
        self->packed_count = memory.packed;
        self->kernel.packed_bytes = (memory.packed + fold->filter_count) * sizeof(real);
        self->kernel.pack = pack;
        self->kernel.packing = packing_of(self);
    }
    name_algorithm(self, job->views[0].rank - 2);
    return NULL;
}

double winograd_cycles(const Job *job, double rival_cycles) {
    Fold fold;
    Scheme scheme;
    const bool is_forced = job->modes.winograd == WHEREVER_POSSIBLE;
    if (!job->modes.winograd || !choose(job, is_forced ? INFINITY : rival_cycles, &fold, &scheme))
        return rival_cycles;
    return is_forced ? -INFINITY : scheme.cycles + fold_cycles(&fold, &scheme);
}

bk_error *prepare_winograd(const Job *job, double rival_cycles, Kernel **kernel) {
    Fold fold;
    Scheme scheme;
    if (!job->modes.winograd ||
        !choose(job, job->modes.winograd == WHEREVER_POSSIBLE ? INFINITY : rival_cycles, &fold, &scheme))
        return NULL;
    Winograd *self = object_new(&winograd_kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->fold = fold;
    self->scheme = scheme;
    self->weight_type = conv_views(job).w->dtype;
    Job direct = *job;
    direct.constant_weights = 0;
    bk_error *error = is_half(self->weight_type)
                          ? prepare_with_wide_weights(&direct, prepare_direct_conv, &self->direct)
                          : prepare_direct_conv(&direct, &self->direct);
    return deliver(&self->kernel, error ? error : complete(self, job), kernel);
}
