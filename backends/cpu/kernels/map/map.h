// This variant's loops for maps. backends/cpu/map/ puts them together.
#pragma once

#include "backends/cpu/kernels/vec.h"
#include "backends/cpu/map/loops.h"

#define real_arithmetic VARIANT(real_arithmetic)
#define real_reductions VARIANT(real_reductions)
#define move_reals VARIANT(move_reals)
#define integer_arithmetic VARIANT(integer_arithmetic)
#define integer_reductions VARIANT(integer_reductions)
#define write_positions VARIANT(write_positions)
#define move_1_byte VARIANT(move_1_byte)
#define move_2_bytes VARIANT(move_2_bytes)

extern const Arithmetic real_arithmetic;
extern const Reductions real_reductions;
void move_reals(Span to, Span from, int64_t rows, int64_t columns);

// Only in the f32 variant.
void move_1_byte(Span to, Span from, int64_t rows, int64_t columns);
void move_2_bytes(Span to, Span from, int64_t rows, int64_t columns);

// Only in the f64 variant.
extern const Arithmetic integer_arithmetic;
extern const Reductions integer_reductions;
void write_positions(Span to, Span from, int64_t rows, int64_t columns);

// Defines a Compute that gives `expression` of `a`, `b` and `c`, of which the first `arity` are read.
#define COMPUTE(name, result_type, argument_type, arity, expression)                                                   \
    static void name(void *to, const void *first, const void *second, const void *third, int64_t count) {              \
        const argument_type *as = first, *bs = (arity) > 1 ? second : first, *cs = (arity) > 2 ? third : first;        \
        SIMD for (int64_t i = 0; i < count; i++) {                                                                     \
            const argument_type a = as[i], b = bs[i], c = cs[i];                                                       \
            (void)a, (void)b, (void)c;                                                                                 \
            ((result_type *)to)[i] = (result_type)(expression);                                                        \
        }                                                                                                              \
    }

// The entries of Arithmetic.load and Arithmetic.store, for each row of DTYPES.
#define LOAD_ENTRY(CODE, name, ...) [BK_##CODE] = load_##name,
#define STORE_ENTRY(CODE, name, ...) [BK_##CODE] = store_##name,

// Forms of the conversions in base/dtype.h that vectorise.
ALWAYS_INLINE float widen_bf16(uint16_t bits) {
    return (union {
               uint32_t bits;
               float value;
           }){(uint32_t)bits << 16}
        .value;
}

ALWAYS_INLINE uint16_t narrow_to_bf16(float value) {
    const uint32_t bits = (union {
                              float value;
                              uint32_t bits;
                          }){value}
                              .bits;
    return (uint16_t)(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Defines an Accumulate from a function that also takes the kind of tally.
#define ACCUMULATE(name, direction, kind, Element)                                                                     \
    static void name(Tally tally, Span from, int64_t rows, int64_t columns) {                                          \
        from.column_step = sizeof(Element);                                                                            \
        direction(kind, tally, from, rows, columns);                                                                   \
    }
