// Cooley and Tukey's decimation in time. The recursion keeps each part in cache, and needs no scratch.
#include "backends/cpu/fft/smooth.h"

enum { LARGEST_RADIX = 5 };

// Inlined for each radix, so that the loops over it unroll and its numbers stay in registers.
#define FOR_EACH_RADIX static inline __attribute__((always_inline))

static inline Pair minus(Pair a, Pair b) { return (Pair){a.real - b.real, a.imag - b.imag}; }
static inline Pair scaled(double factor, Pair a) { return (Pair){factor * a.real, factor * a.imag}; }

// Outputs k and radix - k of a butterfly are `even` minus and plus i times `odd`.
static inline void store_mirrored(Pair even, Pair odd, Pair *low, Pair *high) {
    *low = (Pair){even.real + odd.imag, even.imag - odd.real};
    *high = (Pair){even.real - odd.imag, even.imag + odd.real};
}

// Transforms `radix` numbers, and stores them `stride` apart.
FOR_EACH_RADIX void butterfly(int radix, const Pair *x, Pair *to, int64_t stride) {
    static const double sin_120 = 0.8660254037844386468, cos_72 = 0.3090169943749474241, sin_72 = 0.9510565162951535721,
                        cos_144 = -0.8090169943749474241, sin_144 = 0.5877852522924731292;
    if (radix == 2) {
        to[0] = plus(x[0], x[1]);
        to[stride] = minus(x[0], x[1]);
        return;
    }
    const Pair sum = plus(x[1], x[radix - 1]), difference = minus(x[1], x[radix - 1]);
    Pair *second = to + stride, *last = to + (radix - 1) * stride;
    if (radix == 3) {
        to[0] = plus(x[0], sum);
        store_mirrored(minus(x[0], scaled(0.5, sum)), scaled(sin_120, difference), second, last);
    } else if (radix == 4) {
        to[0] = plus(plus(x[0], x[2]), sum);
        to[2 * stride] = minus(plus(x[0], x[2]), sum);
        store_mirrored(minus(x[0], x[2]), difference, second, last);
    } else {
        const Pair inner_sum = plus(x[2], x[3]), inner_difference = minus(x[2], x[3]);
        to[0] = plus(x[0], plus(sum, inner_sum));
        store_mirrored(plus(x[0], plus(scaled(cos_72, sum), scaled(cos_144, inner_sum))),
                       plus(scaled(sin_72, difference), scaled(sin_144, inner_difference)), second, last);
        store_mirrored(plus(x[0], plus(scaled(cos_144, sum), scaled(cos_72, inner_sum))),
                       minus(scaled(sin_144, difference), scaled(sin_72, inner_difference)), second + stride,
                       last - stride);
    }
}

// Transforms the `radix` interleaved parts, and combines them.
FOR_EACH_RADIX void step(int radix, const Pair *roots, int64_t root_stride, const Pair *from, int64_t stride,
                         int64_t length, Pair *to) {
    const int64_t part = length / radix;
    Pair x[LARGEST_RADIX];
#pragma GCC unroll 5
    for (int i = 0; i < radix; i++) {
        if (part > 1)
            transform_smooth(roots, root_stride * radix, from + i * stride, stride * radix, part, to + i * part);
        x[i] = part > 1 ? to[i * part] : from[i * stride];
    }
    butterfly(radix, x, to, part);
    for (int64_t k = 1; k < part; k++) {
        x[0] = to[k];
#pragma GCC unroll 5
        for (int i = 1; i < radix; i++)
            x[i] = times(to[i * part + k], roots[i * k * root_stride]);
        butterfly(radix, x, to + k, part);
    }
}

void transform_smooth(const Pair *roots, int64_t root_stride, const Pair *from, int64_t stride, int64_t length,
                      Pair *to) {
    if (length == 1)
        *to = *from;
    else if (__builtin_ctzll((uint64_t)length) % 2) // what is left then has its twos in pairs
        step(2, roots, root_stride, from, stride, length, to);
    else if (length % 3 == 0)
        step(3, roots, root_stride, from, stride, length, to);
    else if (length % 4 == 0)
        step(4, roots, root_stride, from, stride, length, to);
    else
        step(5, roots, root_stride, from, stride, length, to);
}
