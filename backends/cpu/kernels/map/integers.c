// The integer lane, which is built with the f64 variant.
#include "backends/common/scalar.h"
#include "backends/cpu/kernels/map/map.h"

#if REAL_BITS == 64
typedef uint64_t wide;

#define ROW(CODE, name, arity, floating, integer, gradients) COMPUTE(compute_##name, int64_t, int64_t, arity, integer)
INSTRUCTIONS(ROW)
#undef ROW

COMPUTE(load_f32, int64_t, float, 1, float_to_int(a))
COMPUTE(load_f64, int64_t, double, 1, float_to_int(a))
COMPUTE(load_bf16, int64_t, uint16_t, 1, float_to_int(widen_bf16(a)))
COMPUTE(load_f16, int64_t, uint16_t, 1, float_to_int(f16_to_float(a)))
COMPUTE(load_i64, int64_t, int64_t, 1, a)
COMPUTE(load_i32, int64_t, int32_t, 1, a)
COMPUTE(load_i16, int64_t, int16_t, 1, a)
COMPUTE(load_i8, int64_t, int8_t, 1, a)
COMPUTE(load_u16, int64_t, uint16_t, 1, a)
COMPUTE(load_u8, int64_t, uint8_t, 1, a)
COMPUTE(load_bool, int64_t, uint8_t, 1, a != 0)

COMPUTE(store_f32, float, int64_t, 1, (double)a)
COMPUTE(store_f64, double, int64_t, 1, a)
COMPUTE(store_bf16, uint16_t, int64_t, 1, narrow_to_bf16((float)(double)a))
COMPUTE(store_f16, uint16_t, int64_t, 1, float_to_f16((float)(double)a))
COMPUTE(store_i64, int64_t, int64_t, 1, a)
COMPUTE(store_i32, int32_t, int64_t, 1, a)
COMPUTE(store_i16, int16_t, int64_t, 1, a)
COMPUTE(store_i8, int8_t, int64_t, 1, a)
COMPUTE(store_u16, uint16_t, int64_t, 1, a)
COMPUTE(store_u8, uint8_t, int64_t, 1, a)
COMPUTE(store_bool, uint8_t, int64_t, 1, a != 0)

const Arithmetic integer_arithmetic = {
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = compute_##name,
    .compute = {INSTRUCTIONS(ROW)},
#undef ROW
    .load = {DTYPES(LOAD_ENTRY)},
    .store = {DTYPES(STORE_ENTRY)},
};

void write_positions(Span to, Span from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        wide *positions = (wide *)span_from(to, row, 0).at;
        const wide first = span_from(from, row, 0).index, step = (wide)from.column_step;
        SIMD for (int64_t column = 0; column < columns; column++) positions[column] = first + (wide)column * step;
    }
}

ALWAYS_INLINE int64_t combine(TallyKind kind, int64_t a, int64_t b) {
    return kind == TALLY_SUM ? (int64_t)((wide)a + (wide)b) : kind == TALLY_MAX ? MAX(a, b) : MIN(a, b);
}

ALWAYS_INLINE void down(TallyKind kind, Tally tally, Span from, int64_t rows, int64_t columns) {
    int64_t *cells = &tally.cells->integer;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t *values = (const int64_t *)span_from(from, row, 0).at;
        SIMD for (int64_t i = 0; i < columns; i++) cells[i] = combine(kind, cells[i], values[i]);
    }
}

ALWAYS_INLINE void across(TallyKind kind, Tally tally, Span from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        const int64_t *values = (const int64_t *)span_from(from, row, 0).at;
        int64_t total = tally.cells[row].integer;
        for (int64_t i = 0; i < columns; i++)
            total = combine(kind, total, values[i]);
        tally.cells[row].integer = total;
    }
}

ACCUMULATE(down_sum, down, TALLY_SUM, int64_t)
ACCUMULATE(down_max, down, TALLY_MAX, int64_t)
ACCUMULATE(down_min, down, TALLY_MIN, int64_t)
ACCUMULATE(across_sum, across, TALLY_SUM, int64_t)
ACCUMULATE(across_max, across, TALLY_MAX, int64_t)
ACCUMULATE(across_min, across, TALLY_MIN, int64_t)

const Reductions integer_reductions = {{down_sum, down_max, down_min}, {across_sum, across_max, across_min}};
#endif
