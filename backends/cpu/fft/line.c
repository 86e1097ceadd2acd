// KISS FFT does the factors 2, 3 and 5. A small remaining factor takes one direct step of Cooley and Tukey, and a large
// one makes the transform a convolution of a length that suits (Bluestein's method).
#include "backends/cpu/fft/line.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_DIRECT_RADIX = 49 }; // about where Bluestein's two longer transforms cost the same

static Pair times(Pair a, Pair b) {
    return (Pair){a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
static Pair conjugate(Pair a) { return (Pair){a.real, -a.imag}; }

static Pair root_of_unity(int64_t power, int64_t order) {
    const double angle = -2 * M_PI * (double)power / (double)order;
    return (Pair){cos(angle), sin(angle)};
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
    plan->kiss = kiss_new((size_t)padded);
    if (!taps || !plan->filter || !plan->kiss) {
        free(taps);
        return out_of_memory();
    }
    // `square` is i * i modulo the period, so that large angles lose no digits.
    for (int64_t i = 0, square = 0; i < length; square = (square + 2 * i++ + 1) % (2 * length)) {
        const Pair chirp = plan->factors[i] = root_of_unity(square, 2 * length);
        taps[i] = taps[i ? padded - i : 0] = (Pair){chirp.real / (double)padded, -chirp.imag / (double)padded};
    }
    kiss_transform(plan->kiss, taps, 1, plan->filter);
    free(taps);
    return NULL;
}

bk_error *line_plan_init(LinePlan *plan, int64_t length) {
    plan->length = length;
    plan->radix = rough_part(length);
    if (plan->radix > 1 && !(plan->factors = calloc((size_t)length, sizeof *plan->factors)))
        return out_of_memory();
    if (plan->radix > LARGEST_DIRECT_RADIX)
        return plan_bluestein(plan);
    for (int64_t i = 0; plan->factors && i < length; i++)
        plan->factors[i] = root_of_unity(i, length);
    if (length > plan->radix && !(plan->kiss = kiss_new((size_t)(length / plan->radix))))
        return out_of_memory();
    return NULL;
}

void line_plan_free(LinePlan *plan) {
    kiss_free(plan->kiss);
    free(plan->factors);
    free(plan->filter);
}

static void transform_by_direct_step(const LinePlan *plan, const Pair *from, Pair *to, Pair *scratch) {
    const int64_t length = plan->length, radix = plan->radix, part = length / radix;
    for (int64_t i = 0; plan->kiss && i < radix; i++)
        kiss_transform(plan->kiss, from + i, (size_t)radix, scratch + i * part);
    const Pair *parts = plan->kiss ? scratch : from;
    for (int64_t within = 0; within < part; within++)
        for (int64_t k = within; k < length; k += part) {
            Pair sum = parts[within];
            for (int64_t i = 1, power = k; i < radix; i++, power += power + k < length ? k : k - length) {
                const Pair term = times(parts[i * part + within], plan->factors[power]);
                sum = (Pair){sum.real + term.real, sum.imag + term.imag};
            }
            to[k] = sum;
        }
}

// The inverse transform of the convolution is the conjugate of the forward one of the conjugates.
static void transform_by_bluestein(const LinePlan *plan, const Pair *from, Pair *to, Pair *scratch) {
    Pair *signal = scratch, *spectrum = scratch + plan->padded;
    for (int64_t i = 0; i < plan->length; i++)
        signal[i] = times(from[i], plan->factors[i]);
    memset(signal + plan->length, 0, (size_t)(plan->padded - plan->length) * sizeof *signal);
    kiss_transform(plan->kiss, signal, 1, spectrum);
    for (int64_t i = 0; i < plan->padded; i++)
        spectrum[i] = conjugate(times(spectrum[i], plan->filter[i]));
    kiss_transform(plan->kiss, spectrum, 1, signal);
    for (int64_t i = 0; i < plan->length; i++)
        to[i] = times(conjugate(signal[i]), plan->factors[i]);
}

void transform_line(const LinePlan *plan, const Pair *from, Pair *to, Pair *scratch) {
    if (plan->radix == 1)
        kiss_transform(plan->kiss, from, 1, to);
    else
        (plan->padded ? transform_by_bluestein : transform_by_direct_step)(plan, from, to, scratch);
}
