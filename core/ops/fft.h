// Discrete Fourier transforms.
#pragma once

#include "core/ops/op.h"

// In the order of the attribute `norm`. Each names the direction that is divided by the length.
typedef enum { NORM_BACKWARD, NORM_FORWARD, NORM_ORTHO } FourierNorm;

typedef struct {
    bool inverse;
    // The signal is real, so its spectrum holds only length / 2 + 1 frequencies along the last of `axes`.
    bool one_sided;
    FourierNorm norm;
    int count;
    int axes[MAX_RANK];
    int64_t lengths[MAX_RANK]; // of the signal, which is cut or padded to them. WHOLE_AXIS goes by the input
} Fourier;

enum { WHOLE_AXIS = -1 };

static inline bool is_halved(const Fourier *fourier, int position) {
    return fourier->one_sided && position == fourier->count - 1;
}

// The result is scaled by the product of the lengths to this power.
static inline double scale_exponent(const Fourier *fourier) {
    return fourier->norm == NORM_ORTHO ? -0.5 : (fourier->norm == NORM_BACKWARD) == fourier->inverse ? -1 : 0;
}

// What a call of fftn, ifftn, rfftn or irfftn asks for, on a tensor of that rank.
Fourier fourier_of(Scope *scope, const Op *op, Attrs attrs, int rank);

// `x` holds pairs along its last axis if `is_paired`. So does the result, but for a one-sided inverse, which is real.
Tensor *fourier_transform(Scope *scope, Tensor *x, bool is_paired, const Fourier *given);

// A shift of `extent` / 2, or for ifftshift of that rounded up.
static inline int shift_rounding(const Op *op) { return op->name[0] == 'i'; }
