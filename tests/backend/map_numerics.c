// Each instruction over its whole range, and reductions of awkward values.
#include <float.h>
#include <math.h>

#include "backends/reference/reference.h"
#include "tests/backend/harness/harness.h"

enum { COUNT = 6000 };

static const double special[] = {0,   -0.0,     1,         -1,  2,     3,      0.5,  -0.5,
                                 2.5, INFINITY, -INFINITY, NAN, 1e-42, 1e-310, 88.7, -103};
enum { SPECIALS = COUNT_OF(special) };

// Every triple of special values, then magnitudes of all sizes.
static double probe(int input, int i, DType dtype) {
    if (i < SPECIALS * SPECIALS * SPECIALS)
        return special[(input == 0 ? i : input == 1 ? i / SPECIALS : i / SPECIALS / SPECIALS) % SPECIALS];
    const double reach = i % 3 ? 5 : dtype == BK_F32 ? 127 : i % 2 ? 1023 : 10;
    return random_real(-1, 1) * exp2(random_real(-reach, reach));
}

// Relative to the value itself, in units of the last place.
static double error_in_ulps(double got, double wanted, DType dtype) {
    if (got == wanted || (isnan(got) && isnan(wanted)))
        return 0;
    const double unit = dtype == BK_F32 ? fmax(fabs(wanted) * FLT_EPSILON, FLT_TRUE_MIN)
                                        : fmax(fabs(wanted) * DBL_EPSILON, DBL_TRUE_MIN);
    return isfinite(got) && isfinite(wanted) ? fabs(got - wanted) / unit : INFINITY;
}

static void check_instruction(Code code, DType dtype) {
    Map map = test_map(1, INTS(COUNT));
    for (int i = 0; i < 3; i++)
        test_input(&map, OPERAND_MEMORY, dtype, NULL);
    test_output(&map, test_code(&map, code, 0, 1, 2), dtype, REDUCE_NONE, NULL);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    for (int i = 0; i < 3 * COUNT; i++)
        store_float(trial->buffers[i % 3].values, dtype, i / 3, probe(i % 3, i / 3, dtype));
    must(trial_run(trial));
    double worst = 0, worst_input = 0;
    for (int i = 0; i < COUNT; i++) {
        double in[3];
        for (int j = 0; j < 3; j++)
            in[j] = load_float(trial->buffers[j].values, dtype, i);
        double wanted = reference_float_instruction(code, in[0], in[1], in[2]);
        wanted = dtype == BK_F32 ? (float)wanted : wanted;
        if (code == CODE_SIGMOID && wanted < (dtype == BK_F32 ? FLT_MIN : DBL_MIN))
            continue; // its formula overflows there, and gives 0 for a subnormal number
        const double error = error_in_ulps(load_float(trial->buffers[3].result, dtype, i), wanted, dtype);
        worst_input = error > worst ? in[0] : worst_input;
        worst = fmax(worst, error);
    }
    tap_ok(worst <= 4, "%s in %s is within 4 units of the last place (%.1f at %g)", code_name(code), dtype_name(dtype),
           worst, worst_input);
    trial_free(trial);
}

// Closely spaced, so that each piece of a fit is met. Few elements run as loops, and many as generated code.
static void check_sweep(Code code, double reach, int64_t count) {
    Map map = test_map(1, INTS(count));
    test_output(&map, test_code(&map, code, test_input(&map, OPERAND_MEMORY, BK_F32, NULL), 0, 0), BK_F32, REDUCE_NONE,
                NULL);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    trial_fill(trial, 0, -reach, reach);
    must(trial_run(trial));
    double worst = 0;
    for (int64_t i = 0; i < count; i++) {
        const float wanted =
            (float)reference_float_instruction(code, load_float(trial->buffers[0].values, BK_F32, i), 0, 0);
        worst = fmax(worst, error_in_ulps(load_float(trial->buffers[1].result, BK_F32, i), wanted, BK_F32));
    }
    tap_ok(worst <= 4, "%s of %d values within %g of 0 is within 4 units of the last place (%.1f)", code_name(code),
           (int)count, reach, worst);
    trial_free(trial);
}

// Arguments whose exact result is a float, and the floats nearest to the zeros of sin and cos.
static void check_delicate_arguments(Code code) {
    Map map = test_map(1, INTS(COUNT));
    const int a = test_input(&map, OPERAND_MEMORY, BK_F32, NULL), b = test_input(&map, OPERAND_MEMORY, BK_F32, NULL);
    test_output(&map, test_code(&map, code, a, b, 0), BK_F32, REDUCE_NONE, NULL);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    float *as = trial->buffers[0].values, *bs = trial->buffers[1].values;
    for (int i = 0; i < COUNT; i++) {
        bs[i] = code == CODE_POW ? (float)random_int(0, 6) : (float)random_real(-3, 3);
        as[i] = code == CODE_POW    ? (float)random_int(-15, 15)
                : code == CODE_FMOD ? bs[i] * (float)random_int(-1, 1 << i % 31)
                                    : (float)(M_PI_2 * (double)random_int(-1, 1 << i % 21));
    }
    must(trial_run(trial));
    double worst = 0;
    for (int i = 0; i < COUNT; i++) {
        const float wanted = (float)reference_float_instruction(code, as[i], bs[i], 0);
        const float got = ((float *)trial->buffers[2].result)[i];
        worst = fmax(worst, signbit(got) == signbit(wanted) ? error_in_ulps(got, wanted, BK_F32) : INFINITY);
    }
    tap_ok(worst <= (code != CODE_POW && code != CODE_FMOD), "%s of delicate arguments (%.1f)", code_name(code), worst);
    trial_free(trial);
}

static void check_random_numbers(DType dtype) {
    Map map = test_map(2, INTS(37, 53));
    const int key = test_input(&map, OPERAND_SCALAR, BK_I64, NULL),
              counter = test_input(&map, OPERAND_INDEX, BK_I64, INTS(1, 37));
    const int value = test_code(&map, CODE_UNIFORM, key, counter, 0);
    map.code[value].lane = (uint8_t)dtype;
    test_output(&map, value, dtype, REDUCE_NONE, NULL);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    trial->tolerance = DBL_MIN;
    trial_check(trial, "random numbers in %s have the reference's bits", dtype_name(dtype));
}

static Trial *statistics_trial(Map *map, int64_t rows, int64_t columns, bool across) {
    *map = test_map(2, INTS(rows, columns));
    const int x = test_input(map, OPERAND_MEMORY, BK_F32, NULL);
    for (Reduce reduce = REDUCE_SUM; reduce <= REDUCE_VARIANCE; reduce++)
        test_output(map, x, BK_F32, reduce, across ? INTS(1, 0) : INTS(0, 1));
    const Job job = map_job(map, 1);
    return trial_new(&job);
}

static void check_statistics(int64_t rows, int64_t columns, bool across) {
    Map map;
    const char *way = across ? "across" : "down";
    const int64_t lines = across ? rows : columns, length = across ? columns : rows;
    Trial *trial = statistics_trial(&map, rows, columns, across);
    trial_fill(trial, 0, 1000.1, 1000.1);
    must(trial_run(trial));
    bool exact = true;
    for (int64_t i = 0; i < lines; i++)
        exact &= ((float *)trial->buffers[REDUCE_MEAN].result)[i] == 1000.1F &&
                 ((float *)trial->buffers[REDUCE_VARIANCE].result)[i] == 0;
    tap_ok(exact, "equal values %s %s have that mean and no variance", way, SHAPE_TEXT(&map));

    trial_fill(trial, 0, 4000, 4001);
    tap_ok(trial_matches(trial), "statistics %s %s do not suffer from a large mean", way, SHAPE_TEXT(&map));

    trial_fill(trial, 0, 0, 1);
    float *x = trial->buffers[0].values;
    for (int64_t i = 0; i < lines; i++)
        x[across ? i * columns : i] = (float)random_real(100, 200);
    tap_ok(trial_matches(trial), "statistics %s %s do not suffer from a first value far off", way, SHAPE_TEXT(&map));

    // Each zero adds the same term, which rounds the same way.
    trial_fill(trial, 0, 0, 0);
    for (int64_t i = 0; i < lines; i++)
        for (int64_t at = 0; at < length; at += length / 3 + 1)
            x[across ? i * columns + at : at * columns + i] = (float)random_real(10, 20);
    tap_ok(trial_matches(trial), "statistics %s %s do not suffer from many zeros", way, SHAPE_TEXT(&map));

    x[0] = INFINITY;
    x[rows / 2 * columns + columns / 2] = NAN;
    x[rows * columns - 1] = -INFINITY;
    trial_check(trial, "statistics %s %s keep NaN and infinities", way, SHAPE_TEXT(&map));
}

// Without a variance, it is only a sum.
static void check_lone_mean(DType dtype, double value, bool across) {
    Map map = test_map(2, INTS(777, 91));
    const int x = test_input(&map, OPERAND_MEMORY, dtype, NULL);
    map.code[x].lane = BK_F32;
    test_output(&map, x, BK_F32, REDUCE_MEAN, across ? INTS(1, 0) : INTS(0, 1));
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    bool right = trial_matches(trial);
    trial_fill(trial, 0, value, value);
    must(trial_run(trial));
    for (int64_t i = 0; i < trial->buffers[1].count; i++)
        right &= load_float(trial->buffers[1].result, BK_F32, i) == load_float(trial->buffers[0].values, dtype, 0);
    tap_ok(right, "a lone mean of %s %s is right, and exact if all are %g", dtype_name(dtype),
           across ? "across" : "down", value);
    trial_free(trial);
}

static void check_fault(void) {
    Map map = test_map(1, INTS(200000));
    const int index = test_input(&map, OPERAND_MEMORY, BK_I64, NULL);
    test_output(&map, test_code(&map, CODE_CHECK, index, test_constant(&map, BK_I64, 10), 0), BK_I64, REDUCE_NONE,
                NULL);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    trial_fill(trial, 0, 0, 9);
    tap_ok(trial_matches(trial), "indices in range pass their check");
    store_int(trial->buffers[0].values, BK_I64, 60000, -7);
    store_int(trial->buffers[0].values, BK_I64, 190000, 10);
    bk_error *error = trial_run(trial);
    tap_ok(error && error->code == BK_ERROR_INDEX && strstr(error->message, "-7"),
           "the first bad index is the one named");
    release(error);
    trial_free(trial);
}

int main(void) {
    require_backend("cpu");
    for (DType dtype = BK_F32; dtype <= BK_F64; dtype++) {
        for (Code code = CODE_NEG; code < CODE_COUNT; code++)
            check_instruction(code, dtype);
        check_random_numbers(dtype);
    }
    static const Code generated[] = {CODE_EXP, CODE_SIGMOID, CODE_TANH, CODE_ERF};
    for (int i = 0; i < COUNT_OF(generated); i++) {
        check_sweep(generated[i], 5, 200);
        check_sweep(generated[i], 5, 100000);
        check_sweep(generated[i], 80, 30000);
    }
    static const Code through_f64[] = {CODE_SIN, CODE_COS, CODE_TAN, CODE_POW, CODE_FMOD};
    for (int i = 0; i < COUNT_OF(through_f64); i++)
        check_delicate_arguments(through_f64[i]);
    for (int across = 0; across < 2; across++) {
        check_lone_mean(BK_F32, 1000.1, across);
        check_lone_mean(BK_BF16, 3e38, across);
        check_lone_mean(BK_U8, 251, across);
    }
    check_statistics(70000, 3, false);
    check_statistics(3000, 72, false);
    check_statistics(255, 64, false);
    check_statistics(3, 70000, true);
    check_statistics(40, 500, true);
    check_statistics(20, 4096, true);
    check_statistics(300, 21, true);
    check_fault();
    return tap_done();
}
