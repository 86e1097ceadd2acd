// The arithmetic of an all-reduce. The ranks' parts are always taken in order, so every run gives the same bits.
#include "backends/mpi/world.h"

enum { BLOCK = 1024 }; // stays in the first cache while each part is added

#define DEFINE_SUM(name, real)                                                                                         \
    static void name(const real *restrict parts, int part_count, int64_t count, real divisor, real *restrict out) {    \
        for (int64_t first = 0; first < count; first += BLOCK) {                                                       \
            const int64_t end = MIN(first + BLOCK, count);                                                             \
            memcpy(out + first, parts + first, (size_t)(end - first) * sizeof(real));                                  \
            for (int part = 1; part < part_count; part++)                                                              \
                for (int64_t i = first; i < end; i++)                                                                  \
                    out[i] += parts[part * count + i];                                                                 \
            for (int64_t i = first; i < end; i++)                                                                      \
                out[i] /= divisor;                                                                                     \
        }                                                                                                              \
    }
DEFINE_SUM(sum_floats, float)   // NOLINT(bugprone-macro-parentheses)
DEFINE_SUM(sum_doubles, double) // NOLINT(bugprone-macro-parentheses)

static double combine_floats(Combine combine, double a, double b) {
    if (combine == COMBINE_MAX || combine == COMBINE_MIN)
        return a != a || (combine == COMBINE_MAX ? a > b : a < b) ? a : b;
    return combine == COMBINE_PRODUCT ? a * b : a + b;
}

static int64_t combine_ints(Combine combine, int64_t a, int64_t b) {
    if (combine == COMBINE_MAX || combine == COMBINE_MIN)
        return combine == COMBINE_MAX ? MAX(a, b) : MIN(a, b);
    return (int64_t)(combine == COMBINE_PRODUCT ? (uint64_t)a * (uint64_t)b : (uint64_t)a + (uint64_t)b);
}

static void combine_element(const Collective *collective, const void *parts, int part_count, int64_t count, int64_t i,
                            void *out) {
    const DType dtype = collective->dtype;
    if (dtype_is_float(dtype)) {
        double value = load_float(parts, dtype, i);
        for (int part = 1; part < part_count; part++)
            value = combine_floats(collective->combine, value, load_float(parts, dtype, part * count + i));
        store_float(out, dtype, i, collective->combine == COMBINE_MEAN ? value / part_count : value);
    } else {
        int64_t value = load_int(parts, dtype, i);
        for (int part = 1; part < part_count; part++)
            value = combine_ints(collective->combine, value, load_int(parts, dtype, part * count + i));
        store_int(out, dtype, i, value);
    }
}

void combine_parts(const Collective *collective, const void *parts, int part_count, int64_t count, void *out) {
    const bool adds = collective->combine == COMBINE_SUM || collective->combine == COMBINE_MEAN;
    const int divisor = collective->combine == COMBINE_MEAN ? part_count : 1;
    if (adds && collective->dtype == BK_F32)
        sum_floats(parts, part_count, count, (float)divisor, out);
    else if (adds && collective->dtype == BK_F64)
        sum_doubles(parts, part_count, count, divisor, out);
    else
        for (int64_t i = 0; i < count; i++)
            combine_element(collective, parts, part_count, count, i, out);
}
