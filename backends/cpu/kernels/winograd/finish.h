// Applies a simple epilogue to results in registers, and stores them.
#pragma once

#include "backends/cpu/kernels/winograd/transforms.h"

// Where one vector of channels goes for each result of a line. The offsets are in bytes.
typedef struct {
    char *first;
    const int64_t *offsets;
    int64_t channel; // counted from the finish's
    int lanes;
    bool is_bf16;
} Targets;

// The terms of simple_apply before and after the residual, each tested once for a line.
ALWAYS_INLINE void scale_values(int count, vec *values, const Simple *simple, int64_t channel) {
    if (simple->shift)
        EACH(i, count) values[i] -= vec_load(simple->shift + channel);
    if (simple->scale)
        EACH(i, count) values[i] *= vec_load(simple->scale + channel);
    if (simple->bias)
        EACH(i, count) values[i] += vec_load(simple->bias + channel);
}

ALWAYS_INLINE void activate_values(int count, vec *values, const Simple *simple, int64_t channel) {
    if (simple->clips) {
        const vec low = vec_splat(simple->low), high = vec_splat(simple->high);
        EACH(i, count) values[i] = vec_at_most(vec_at_least(values[i], low), high);
    } else if (simple->slope) {
        const vec slope = vec_load(simple->slope + channel);
        EACH(i, count) values[i] = vec_select(values[i] < 0, values[i] * slope, values[i]);
    }
}

// Stores the last result first. Gives zeros, unless a result was not finite. Only the last depends on the point at
// infinity, which is skipped where it can be, so it counts only where `has_last`.
ALWAYS_INLINE vec finish_values(const Finish *finish, int count, vec *values, vec_mask has_last, Targets to) {
    vec sum = (vec)((vec_mask)values[count - 1] & has_last);
    EACH(i, count - 1) sum += values[i];
    const Simple *simple = finish->simple;
    if (simple) {
        scale_values(count, values, simple, finish->channel + to.channel);
        if (simple->residual) {
            const char *residual = (const char *)simple->residual + (to.first - (const char *)finish->view);
            EACH(i, count) values[i] += load_channels(residual + to.offsets[i], to.lanes, to.is_bf16);
        }
        activate_values(count, values, simple, finish->channel + to.channel);
    }
    EACH(i, count) store_channels(to.first + to.offsets[count - 1 - i], values[count - 1 - i], to.lanes, to.is_bf16);
    return sum * 0;
}
