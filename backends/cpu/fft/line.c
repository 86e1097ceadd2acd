// A length's factors 2, 3 and 5 are the smooth transform's. A small remaining factor takes one direct step of Cooley
// and Tukey, and a large one makes the transform a convolution of a smooth length (Bluestein's method).
#include "backends/cpu/fft/line.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_DIRECT_RADIX = 49 }; // about where Bluestein's two longer transforms cost the same

static Pair conjugate(Pair a) { return (Pair){a.real, -a.imag}; }

static Pair root_of_unity(int64_t power, int64_t order) {
    const double angle = -2 * M_PI * (double)power / (double)order;
    return (Pair){cos(angle), sin(angle)};
}

static Pair *roots_of_unity(int64_t order) {
    Pair *roots = calloc((size_t)order, sizeof *roots);
    for (int64_t i = 0; roots && i < order; i++)
        roots[i] = 2 * i > order ? conjugate(roots[order - i]) : root_of_unity(i, order);
    return roots;
}

static int64_t rough_part(int64_t length) {
    for (int prime = 2; prime <= 5; prime++)
        while (length % prime == 0)
            length /= prime;
    return length;
}

static int64_t next_smooth(int64_t least) {
    int64_t best = INT64_MAX;
    for (int64_t fives = 1; fives < 2 * least; fives *= 5)
        for (int64_t odd = fives; odd < 2 * least; odd *= 3) {
            int64_t length = odd;
            while (length < least)
                length *= 2;
            best = length < best ? length : best;
        }
    return best;
}

static bk_error *plan_bluestein(LinePlan *plan) {
    const int64_t length = plan->length, padded = plan->padded = next_smooth(2 * length - 1);
    Pair *taps = calloc((size_t)padded, sizeof *taps);
    plan->filter = calloc((size_t)padded, sizeof *plan->filter);
    plan->chirp = calloc((size_t)length, sizeof *plan->chirp);
    plan->roots = roots_of_unity(padded);
    if (!taps || !plan->filter || !plan->chirp || !plan->roots) {
        free(taps);
        return out_of_memory();
    }
    // `square` is i * i modulo the period, so that large angles lose no digits.
    for (int64_t i = 0, square = 0; i < length; square = (square + 2 * i++ + 1) % (2 * length)) {
        const Pair chirp = plan->chirp[i] = root_of_unity(square, 2 * length);
        taps[i] = taps[i ? padded - i : 0] = (Pair){chirp.real / (double)padded, -chirp.imag / (double)padded};
    }
    transform_smooth(plan->roots, 1, taps, 1, padded, plan->filter);
    free(taps);
    return NULL;
}

bk_error *line_plan_init(LinePlan *plan, int64_t length) {
    plan->length = length;
    plan->radix = rough_part(length);
    if (plan->radix > LARGEST_DIRECT_RADIX)
        return plan_bluestein(plan);
    plan->roots = roots_of_unity(length);
    return plan->roots ? NULL : out_of_memory();
}

void line_plan_free(LinePlan *plan) {
    free(plan->roots);
    free(plan->chirp);
    free(plan->filter);
}

static void transform_by_direct_step(const LinePlan *plan, const Pair *from, Pair *to, Pair *parts) {
    const int64_t length = plan->length, radix = plan->radix, part = length / radix;
    for (int64_t i = 0; i < radix; i++)
        transform_smooth(plan->roots, radix, from + i, radix, part, parts + i * part);
    for (int64_t within = 0; within < part; within++)
        for (int64_t k = within; k < length; k += part) {
            Pair sum = parts[within];
            for (int64_t i = 1, power = k; i < radix; i++, power += power + k < length ? k : k - length)
                sum = plus(sum, times(parts[i * part + within], plan->roots[power]));
            to[k] = sum;
        }
}

// The inverse transform of the convolution is the conjugate of the forward one of the conjugates.
static void transform_by_bluestein(const LinePlan *plan, const Pair *from, Pair *to, Pair *scratch) {
    Pair *signal = scratch, *spectrum = scratch + plan->padded;
    for (int64_t i = 0; i < plan->length; i++)
        signal[i] = times(from[i], plan->chirp[i]);
    memset(signal + plan->length, 0, (size_t)(plan->padded - plan->length) * sizeof *signal);
    transform_smooth(plan->roots, 1, signal, 1, plan->padded, spectrum);
    for (int64_t i = 0; i < plan->padded; i++)
        spectrum[i] = conjugate(times(spectrum[i], plan->filter[i]));
    transform_smooth(plan->roots, 1, spectrum, 1, plan->padded, signal);
    for (int64_t i = 0; i < plan->length; i++)
        to[i] = times(conjugate(signal[i]), plan->chirp[i]);
}

void transform_line(const LinePlan *plan, const Pair *from, Pair *to, Pair *scratch) {
    if (plan->radix == 1)
        transform_smooth(plan->roots, 1, from, 1, plan->length, to);
    else
        (plan->padded ? transform_by_bluestein : transform_by_direct_step)(plan, from, to, scratch);
}
