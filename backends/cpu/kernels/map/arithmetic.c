// Instructions and conversions in a floating lane.
#if defined(__x86_64__) && __GNUC__ >= 12                // older versions would forget the other flags
#pragma GCC optimize("schedule-insns", "sched-pressure") // interleaves the chains in `apply`
#endif

#include <tgmath.h>

#include "backends/common/scalar.h"
#include "backends/cpu/kernels/map/elementary.h"
#include "backends/cpu/kernels/map/map.h"
#include "backends/cpu/kernels/map/through_f64.h"

// The compiler vectorises the plain rows of the table. The rest call the C library, unless they are replaced below.
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Woverride-init"
#define ROW(CODE, name, arity, floating, integer, gradients) COMPUTE(compute_##name, real, real, arity, floating)
INSTRUCTIONS(ROW)
#undef ROW

// Each function is one long chain of dependent steps, so several run side by side.
enum { ABREAST = 4 };

ALWAYS_INLINE void apply(vec (*function)(vec), real *to, const real *from, int64_t count) {
    int64_t i = 0;
    for (; i + ABREAST * (int64_t)LANES <= count; i += ABREAST * (int64_t)LANES) {
        vec values[ABREAST];
        UNROLLED for (int64_t j = 0; j < ABREAST; j++) values[j] = function(vec_load(from + i + j * LANES));
        UNROLLED for (int64_t j = 0; j < ABREAST; j++) vec_store(to + i + j * LANES, values[j]);
    }
    for (; i < count; i += LANES) {
        const int lanes = (int)MIN(count - i, LANES);
        vec_store_first(to + i, function(vec_load_first(from + i, lanes)), lanes);
    }
}

#define ELEMENTARY(name)                                                                                               \
    static void vector_##name(void *to, const void *from, const void *second, const void *third, int64_t count) {      \
        (void)second, (void)third;                                                                                     \
        apply(vec_##name, to, from, count);                                                                            \
    }

ELEMENTARY(exp)
ELEMENTARY(expm1)
ELEMENTARY(log)
ELEMENTARY(log1p)
ELEMENTARY(tanh)
ELEMENTARY(sigmoid)

#if REAL_BITS == 32
// In pieces, since `to` may be an argument that the C library still needs.
#define THROUGH_F64(name, arity, is_usual, usual, otherwise)                                                           \
    static void vector_##name(void *to, const void *first, const void *second, const void *third, int64_t count) {     \
        enum { PIECE = 256 };                                                                                          \
        const real *as = first, *bs = (arity) > 1 ? second : first;                                                    \
        real results[PIECE];                                                                                           \
        (void)third;                                                                                                   \
        for (int64_t done = 0; done < count; done += PIECE, as += PIECE, bs += PIECE) {                                \
            const int length = (int)MIN(PIECE, count - done);                                                          \
            int unusual = 0;                                                                                           \
            _Pragma("omp simd reduction(|:unusual)") for (int i = 0; i < length; i++) {                                \
                const real a = as[i], b = bs[i];                                                                       \
                (void)b;                                                                                               \
                results[i] = (real)(usual);                                                                            \
                unusual |= !(is_usual);                                                                                \
            }                                                                                                          \
            for (int i = 0; unusual && i < length; i++) {                                                              \
                const real a = as[i], b = bs[i];                                                                       \
                (void)b;                                                                                               \
                results[i] = (is_usual) ? results[i] : (otherwise);                                                    \
            }                                                                                                          \
            memcpy((real *)to + done, results, (size_t)length * sizeof(real));                                         \
        }                                                                                                              \
    }

THROUGH_F64(sin, 1, is_usual_angle(a), shifted_sine(a, 0), sin(a))
THROUGH_F64(cos, 1, is_usual_angle(a), shifted_sine(a, 0.5), cos(a))
THROUGH_F64(tan, 1, is_usual_angle(a), shifted_sine(a, 0) / shifted_sine(a, 0.5), tan(a))
THROUGH_F64(atan2, 2, is_usual_direction(a, b), direction(a, b), atan2(a, b))
THROUGH_F64(fmod, 2, is_usual_division(a, b), left_over(a, b), fmod(a, b))
#endif

#if REAL_BITS == 32 && VEC_BYTES >= 32 // with fewer lanes, the C library is faster
THROUGH_F64(pow, 2, is_usual_power(a, b), usual_power(a, b), pow(a, b))
#else
#define vector_pow compute_pow
#endif

COMPUTE(compute_square, real, real, 1, a *a)
COMPUTE(compute_cube, real, real, 1, a *a *a)

static void compute_power(void *to, const void *bases, const void *exponents, const void *third, int64_t count) {
    const real *powers = exponents, first = powers[0];
    real_bits differs = 0;
    _Pragma("omp simd reduction(|:differs)") for (int64_t i = 0; i < count; i++) differs |= powers[i] != first;
    const Compute compute = differs ? vector_pow : first == 2 ? compute_square : first == 3 ? compute_cube : vector_pow;
    compute(to, bases, exponents, third, count);
}

#if REAL_BITS == 32
ELEMENTARY(erf)
COMPUTE(compute_uniform, real, int64_t, 2, random_uniform_f32(a, b))
#else
COMPUTE(compute_uniform, real, int64_t, 2, random_uniform_f64(a, b))
#endif

COMPUTE(load_f32, real, float, 1, a)
COMPUTE(load_f64, real, double, 1, a)
COMPUTE(load_bf16, real, uint16_t, 1, widen_bf16(a))
COMPUTE(load_i64, real, int64_t, 1, (double)a)
COMPUTE(load_i32, real, int32_t, 1, a)
COMPUTE(load_i16, real, int16_t, 1, a)
COMPUTE(load_i8, real, int8_t, 1, a)
COMPUTE(load_u16, real, uint16_t, 1, a)
COMPUTE(load_u8, real, uint8_t, 1, a)
COMPUTE(load_bool, real, uint8_t, 1, (real_bits)(a != 0))
COMPUTE(load_f16_slowly, real, uint16_t, 1, f16_to_float(a))

COMPUTE(store_f32, float, real, 1, a)
COMPUTE(store_f64, double, real, 1, a)
COMPUTE(store_bf16, uint16_t, real, 1, narrow_to_bf16((float)a))
COMPUTE(store_i64, int64_t, real, 1, float_to_int(a))
COMPUTE(store_i32, int32_t, real, 1, float_to_int(a))
COMPUTE(store_i16, int16_t, real, 1, float_to_int(a))
COMPUTE(store_i8, int8_t, real, 1, float_to_int(a))
COMPUTE(store_u16, uint16_t, real, 1, float_to_int(a))
COMPUTE(store_u8, uint8_t, real, 1, float_to_int(a))
COMPUTE(store_bool, uint8_t, real, 1, a != 0)
COMPUTE(store_f16_slowly, uint16_t, real, 1, float_to_f16((float)a))

static void load_f16(void *to, const void *from, const void *second, const void *third, int64_t count) {
    int64_t done = 0;
#if defined(__F16C__) && REAL_BITS == 32
    for (; done + 8 <= count; done += 8)
        _mm256_storeu_ps((real *)to + done,
                         _mm256_cvtph_ps(_mm_loadu_si128((const void *)((const uint16_t *)from + done))));
#endif
    load_f16_slowly((real *)to + done, (const uint16_t *)from + done, second, third, count - done);
}

static void store_f16(void *to, const void *from, const void *second, const void *third, int64_t count) {
    int64_t done = 0;
#if defined(__F16C__) && REAL_BITS == 32
    for (; done + 8 <= count; done += 8)
        _mm_storeu_si128((void *)((uint16_t *)to + done),
                         _mm256_cvtps_ph(_mm256_loadu_ps((const real *)from + done), _MM_FROUND_TO_NEAREST_INT));
#endif
    store_f16_slowly((uint16_t *)to + done, (const real *)from + done, second, third, count - done);
}

const Arithmetic real_arithmetic = {
    .compute =
        {
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = compute_##name,
            INSTRUCTIONS(ROW)
#undef ROW
                [CODE_UNIFORM] = compute_uniform,
            [CODE_POW] = compute_power,
            [CODE_EXP] = vector_exp,
            [CODE_EXPM1] = vector_expm1,
            [CODE_LOG] = vector_log,
            [CODE_LOG1P] = vector_log1p,
            [CODE_TANH] = vector_tanh,
            [CODE_SIGMOID] = vector_sigmoid,
#if REAL_BITS == 32
            [CODE_ERF] = vector_erf,
            [CODE_SIN] = vector_sin,
            [CODE_COS] = vector_cos,
            [CODE_TAN] = vector_tan,
            [CODE_ATAN2] = vector_atan2,
            [CODE_FMOD] = vector_fmod,
#endif
        },
    .load = {DTYPES(LOAD_ENTRY)},
    .store = {DTYPES(STORE_ENTRY)},
};
