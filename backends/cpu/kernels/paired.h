// Matrix products by Winograd's inner product, for cores whose adders would otherwise be idle. It takes a pair of steps
// along the depth with one multiply-add and two additions:
//
//     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms are summed once for each row and each column. Adding `a` to `b` keeps the bits of both only if
// they are of one size. So both are first *balanced*: scaled by powers of two, to a root mean square near 1.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define balance_weights VARIANT(balance_weights)
#define restore_weights VARIANT(restore_weights)
#define scale_rows VARIANT(scale_rows)
#define paired_panel VARIANT(paired_panel)
#define paired_cycles VARIANT(paired_cycles)
#define scaling_cycles VARIANT(scaling_cycles)

// With AVX2's 16 registers, the loads eat up the gain.
#define CAN_PAIR (REAL_BITS == 32 && VEC_BYTES == 64)

// A turn is five times a pair and a single step, which keeps adders and multipliers equally busy, and one step more.
// Every other pair takes (a0 - b1) (b0 - a1) instead, so that the extra terms of positive inputs do not pile up.
enum { PAIRED_TURN = 16, TURN_PAIRS = 5, PAIR_PERIOD = 3 };

// The sign of the extra terms of the pair that starts at this step of a turn, or 0 if none does.
ALWAYS_INLINE int pair_sign(int step) {
    return step % PAIR_PERIOD || step >= TURN_PAIRS * PAIR_PERIOD ? 0 : step % 2 ? -1 : 1;
}

// A packed matrix whose panels are PAIRED_WIDTH wide, followed by its factors. Weight (k, j) is the packed value times
// column_scales[j] times step_scales[k]. A panel that is unfit for pairing stays as it was.
typedef struct {
    real *panels;
    int64_t depth, columns;
} Balanced;

static inline int64_t padded_columns(Balanced b) { return round_up(b.columns, LANES); }
static inline int64_t factor_count(Balanced b) { return round_up(b.depth, PAIRED_TURN) + 3 * padded_columns(b); }

static inline real *step_scales(Balanced b) { return b.panels + b.depth * padded_columns(b); }
static inline real *column_scales(Balanced b) { return step_scales(b) + round_up(b.depth, PAIRED_TURN); }
static inline real *column_terms(Balanced b) { return column_scales(b) + padded_columns(b); } // negated
static inline real *panel_flags(Balanced b) { return column_terms(b) + padded_columns(b); }   // by first column
static inline bool is_balanced(Balanced b, int64_t column) { return panel_flags(b)[column] != 0; }

// Scales the panels in place, and fills in the factors.
void balance_weights(Balanced weights, int threads);

// Copies `steps` rows of the balanced panel that starts at `column`, as they were before.
void restore_weights(Balanced weights, int64_t column, int64_t begin, int64_t steps, real *to);

// Scaled rows lie tile by tile, in the order in which they are read: for each turn, that turn of each row. After the
// turns come a factor that scales each row back, and then each row's extra terms times that, negated.
enum { PAIRED_HEIGHT = 8, PAIRED_VECTORS = 2, PAIRED_WIDTH = PAIRED_VECTORS * LANES };
enum { TURN_OF_TILE = PAIRED_HEIGHT * PAIRED_TURN };

static inline int64_t tile_factors_at(int64_t depth) { return divide_up(depth, PAIRED_TURN) * TURN_OF_TILE; }
static inline int64_t scaled_tile_count(int64_t depth) { return tile_factors_at(depth) + PAIRED_TURN; }

// Tiles are of nearly equal height, and the taller ones come first.
static inline int64_t paired_tiles(int64_t rows) { return divide_up(rows, PAIRED_HEIGHT); }

// Balances the rows of `source->a`, each of whose turns must be contiguous.
// False if a row is not finite, or too large or too small to be scaled.
bool scale_rows(const Gemm *source, Balanced weights, real *to);

// Like gemm_panel, with `scaled` in place of `a`, for the steps from `begin` on of the panel that starts at `column`.
// Until the depth's last piece, `c` holds sums that are not yet scaled back.
void paired_panel(const Gemm *gemm, const real *scaled, Balanced weights, int64_t begin, int64_t column);

double paired_cycles(int64_t rows, int64_t columns, int64_t depth);
double scaling_cycles(int64_t rows, int64_t depth);
