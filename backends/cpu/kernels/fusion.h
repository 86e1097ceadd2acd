// Runs a job's prologues and epilogue from inside a heavy kernel, on tiles that are still in cache.
//
//     prepare:  fusion_new for each offer; add fusion_workspace_bytes to the kernel's workspace
//     run:      fusion_begin; then, in any task, fusion_tile on each finished tile; then fusion_end
//
// Every offer can run this way. Most are also *simple*, and then a kernel may apply `run->simple` in registers
// instead. After a simple epilogue it calls fusion_rest on the stored tile, which takes the statistics, if any.
// A view of another type than the kernel's tiles is *converted*: it has a fusion even without an offer. Unless that
// is simple (see fusion_new_typed), its tiles lie in scratch memory, from where an epilogue stores them in the view.
// Every function here accepts the null that stands for "no offer", and does nothing with it.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"
#include "backends/cpu/offers.h"

#define fusion_new VARIANT(fusion_new)
#define fusion_new_typed VARIANT(fusion_new_typed)
#define fusion_free VARIANT(fusion_free)
#define fusion_workspace_bytes VARIANT(fusion_workspace_bytes)
#define fusion_is_simple VARIANT(fusion_is_simple)
#define fusion_scales VARIANT(fusion_scales)
#define fusion_is_affine VARIANT(fusion_is_affine)
#define fusion_is_activation VARIANT(fusion_is_activation)
#define fusion_begin VARIANT(fusion_begin)
#define fusion_tile VARIANT(fusion_tile)
#define fusion_rest VARIANT(fusion_rest)
#define fusion_end VARIANT(fusion_end)

enum { MAX_OFFER_STREAMS = 6 };
enum { SIMPLE_PADDING = 64 }; // how far past the last channel the arrays of a Simple may be read

// y = activation((x - shift) * scale + bias + residual), where a null array leaves its term out.
typedef struct {
    const real *shift, *scale, *bias; // by channel
    const real *residual;             // dense, like the view
    const real *slope;                // by channel: the activation is v < 0 ? v * slope : v
    bool clips;                       // the activation is clip(v, low, high); ReLU has 0 and infinity
    real low, high;
    const real *source; // a prologue's x: dense, like the view
    int64_t channels;
} Simple;

// `x` holds the `count` (1 to LANES) channels of `row` from `channel` on. Lanes past `count` come back as anything.
// Copy the Simple to a local variable first, or the compiler reloads it after each store.
ALWAYS_INLINE vec simple_apply(const Simple *simple, vec x, int64_t row, int64_t channel, int count) {
    if (simple->shift)
        x -= vec_load(simple->shift + channel);
    if (simple->scale)
        x *= vec_load(simple->scale + channel);
    if (simple->bias)
        x += vec_load(simple->bias + channel);
    if (simple->residual) {
        const real *residual = simple->residual + row * simple->channels + channel;
        x += count == LANES ? vec_load(residual) : vec_load_first(residual, count);
    }
    if (simple->clips)
        x = vec_at_most(vec_at_least(x, vec_splat(simple->low)), vec_splat(simple->high));
    else if (simple->slope)
        x = vec_select(x < 0, x * vec_load(simple->slope + channel), x);
    return x;
}

// Rows `row`, `row + row_step`, ... and channels from `channel` on, of the view as (rows, channels).
// Element (i, j) of the tile is data[i * stride + j], which may lie in the view itself or in scratch memory.
// A call costs some tens of nanoseconds, so give it a thousand elements or more, and whole rows where that is easy.
typedef struct {
    real *data; // or elements of the type that fusion_new_typed was given
    int64_t stride;
    int64_t row, rows;
    int64_t row_step; // 0 means 1
    int64_t channel, channels;
    // Which partial results an epilogue's reductions go to. The slots are merged in order, so a task's slot must
    // follow from its index, never from its worker. Tasks may share a slot only if they share no channel.
    int64_t slot;
} Tile;

typedef struct Fusion Fusion;

// An array that is laid out like a view, in any type, for a kernel to prefetch.
typedef struct {
    const char *at;
    int64_t size; // of an element
} OfferStream;

typedef struct {
    Simple simple;                          // all null, which is y = x, unless the offer is simple
    bool has_rest;                          // false when fusion_rest would do nothing
    OfferStream streams[MAX_OFFER_STREAMS]; // the operands that are not the tile
    int stream_count;
} FusionRun;

// Whether a view needs converting for tiles of reals. Input 1 of other jobs holds weights or a pooling's taps.
static inline bool is_converted(const Job *job, int offer) {
    return (offer != 1 || job_record(job)->prologues & INPUT(1)) && view_of_offer(job, offer)->dtype != REAL_DTYPE;
}

// Whether an input reaches tiles of reals through a fusion.
static inline bool is_computed(const Job *job, int input) { return job->prologues[input] || is_converted(job, input); }

// Leaves `*fusion` null only if there is neither an offer nor a conversion. Each slot costs up to 32 bytes for each
// channel and reduction, and the time to merge them: a few for each thread are plenty.
bk_error *fusion_new(const Job *job, int offer, int64_t slots, Fusion **fusion);
// For tiles of any type. If the kernel `stores_narrow`, an epilogue with the job's own narrow type may be simple too.
// Its residual has that type, it rounds after the activation, and the tiles of fusion_rest lie in the view.
bk_error *fusion_new_typed(const Job *job, int offer, int64_t slots, DType tile_type, bool stores_narrow,
                           Fusion **fusion);
void fusion_free(Fusion *fusion);
size_t fusion_workspace_bytes(const Fusion *fusion); // a multiple of 64
bool fusion_is_simple(const Fusion *fusion);
bool fusion_scales(const Fusion *fusion);        // whether a simple one has a shift or a scale
bool fusion_is_affine(const Fusion *fusion);     // simple, with no more than a scale, a bias and a clamp
bool fusion_is_activation(const Fusion *fusion); // simple, with no more than a bias and a clamp or a slope

// Computes what depends only on the channel. `args` are all of the launch's, and the result lies in `workspace`.
const FusionRun *fusion_begin(const Fusion *fusion, const Arg *args, void *workspace);

// A prologue fills the tile, as often as the kernel likes. An epilogue reads the bare result there and replaces it,
// and must see each element exactly once.
void fusion_tile(const FusionRun *run, const Tile *tile);

// What is left of a simple epilogue once the tile holds the results of simple_apply.
void fusion_rest(const FusionRun *run, const Tile *tile);

// Stores an epilogue's reductions, after all tasks have finished.
void fusion_end(const FusionRun *run);
