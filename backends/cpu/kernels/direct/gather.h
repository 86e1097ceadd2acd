// Cuts a problem's target into blocks, and finds each block's windows without an im2col buffer.
//
// A block's part of the source is *staged*: copied with its padding into a box of scratch memory. There, every
// element of every window lies at a row's offset plus a tap's offset, and all blocks share the tables of both.
// A source that needs no padding is read in place in the same way.
//
// A strided transposed problem falls into *phases*: target positions that are equal modulo the stride meet the same
// taps, and form a dense problem. Blocks are cut from the *grid* of target positions divided by the stride.
#pragma once

#include "backends/cpu/kernels/direct/problem.h"
#include "backends/cpu/kernels/fusion.h"

#define gather_shape VARIANT(gather_shape)
#define gather_next_cut VARIANT(gather_next_cut)
#define gather_cycles VARIANT(gather_cycles)
#define gather_build VARIANT(gather_build)
#define gather_free VARIANT(gather_free)
#define gather_block VARIANT(gather_block)
#define gather_phase_rows VARIANT(gather_phase_rows)
#define fill_tile VARIANT(fill_tile)
#define gather_source VARIANT(gather_source)

// A block is `count` steps of the grid along `axis`, one along each axis before, and all along those after.
typedef struct {
    int axis;
    int64_t count;
} Cut;

typedef struct {
    int64_t channels; // staged at a time
    int64_t lanes;    // the depth counts in units of this many channels, padded with zeros
    const Microkernel *microkernel;
    uint8_t zero_point; // what pads bytes
    bool computed;      // by a prologue or a conversion
    bool staged;        // even if there is no padding
    bool clipped;       // see clipping.h
    bool joins_groups;  // see Gather.staged_groups
} GatherOptions;

typedef struct {
    int64_t grid, block;   // extents
    int64_t period;        // target positions in a step of the grid
    int64_t step;          // source positions in a step of the grid
    int64_t first, last;   // the least and greatest shifts of any tap
    int64_t pieces;        // 1, or one for each tap where the windows cover too little of the range that they span
    int64_t length, pitch; // of a piece in the box
    int64_t target_rows;   // between neighbouring target positions
} GatherAxis;

typedef struct {
    int64_t remainders[MAX_AXES];
    int64_t rows_per_step; // along the cut
    int64_t tap_count, depth, depth_before;
    bool dense_turns; // of source_depth, as in a Gemm
    int64_t *taps, *source_rows, *source_depth, *target_rows;
} Phase;

typedef struct {
    Problem problem;
    Cut cut;
    GatherOptions options;
    GatherAxis axes[MAX_AXES];
    bool planar;           // the box has a plane for each word of channels
    int64_t staged_groups; // how many the box holds side by side, since narrow ones are slow to stage alone
    int64_t channel_pitch, target_pitch, box_positions;
    int64_t box_count;                       // in words
    int64_t blocks, block_rows, phase_count; // block_rows counts one phase of a whole block
    int64_t block_positions;                 // of the target, in all phases
    int64_t busy_phases, phase_rows;         // for estimates: the phases with work, and the rows of a typical one
    int64_t live_taps, image_pairs;          // if clipped: the taps that join any pair, and the pairs in an image
    Phase *phases;
    int64_t *tables;
} Gather;

typedef struct {
    int64_t origin[MAX_AXES]; // in the grid
    int64_t target_row;
} Block;

// Fills in all but the tables, quickly enough to try many cuts. The gather starts with its problem and options.
void gather_shape(Gather *gather, Cut cut);

// Steps through the cuts worth trying, from a zeroed one. False after the last.
bool gather_next_cut(const Gather *gather, int threads, Cut *cut);

// What staging one block of one group costs, apart from reading memory.
double gather_cycles(const Gather *gather);

// In the tables, neighbouring positions of the target lie `target_pitch` apart.
bk_error *gather_build(Gather *gather, int64_t target_pitch);
void gather_free(Gather *gather);

Block gather_block(const Gather *gather, int64_t index);
int64_t gather_phase_rows(const Gather *gather, const Block *block, const Phase *phase);

// The memory or the prologue that a source comes from.
typedef struct {
    const void *data;
    const FusionRun *prologue;
    int64_t partner; // if not 0, each bf16 shares a word with the one this far on: see weight_grad.h
} Source;

static inline bool is_paired(const Source *source) { return REAL_BITS == 32 && source->partner; }

// Fills a tile from a prologue, or with pairs. The view's rows are `row_length` long.
void fill_tile(const Source *source, int64_t row_length, const Tile *tile);

// Gives the address that the phases' source offsets count from, for the channels from `channel` on in `group`.
const void *gather_source(const Gather *gather, const Block *block, Source source, int64_t group, int64_t channel,
                          real *box);

// With few target channels or bundled groups, vectors run along the source channels too.
static inline bool is_lanewise(const GatherOptions *options) { return options->lanes > options->microkernel->group; }

// The zero point in each element of each word.
static inline vec padding_of(const GatherOptions *options) {
    const uint32_t ones = options->microkernel->group == 4 ? 0x01010101 : 0x00010001;
    return (vec)((vec_mask){0} + (real_bits)(options->zero_point * ones));
}

static inline int64_t tap_remainder(const Problem *problem, const Axis *axis, int64_t tap) {
    const int64_t reach = tap * axis->dilation - axis->pad;
    return problem->transposed ? (reach % axis->stride + axis->stride) % axis->stride : 0;
}

// The source position that a tap reads for the grid's origin.
static inline int64_t tap_shift(const Problem *problem, const Axis *axis, int64_t tap) {
    const int64_t reach = tap * axis->dilation - axis->pad;
    return problem->transposed ? (tap_remainder(problem, axis, tap) - reach) / axis->stride : reach;
}
