// Map programs as heavy kernels run them: on tiles, between narrow types, with awkward values.
#include <float.h>
#include <math.h>

#include "backends/cpu/map/program.h"
#include "backends/reference/reference.h"
#include "tests/backend/harness/programs.h"

enum { ROWS = 150, COLUMNS = 203, COUNT = ROWS * COLUMNS, MOST_OPERANDS = 10 };

typedef struct {
    Map map;
    bool flushes, in_tiles;
    bool zeros_are_equal; // whatever their signs
    int64_t data[MOST_OPERANDS][COUNT], wanted[2][COUNT];
} Case;

static Case the_case;

static Case *case_new(int64_t columns, bool flushes) {
    the_case.map = test_map(2, INTS(ROWS, columns));
    the_case.flushes = flushes;
    the_case.in_tiles = random_int(0, 1);
    the_case.zeros_are_equal = false;
    return &the_case;
}

static int add_input(Case *test, DType dtype, const int64_t *strides, double low, double high) {
    for (int i = 0; i < COUNT; i++)
        store_float(test->data[test->map.input_count], dtype, i, random_real(low, high));
    const int load = test_input(&test->map, OPERAND_MEMORY, dtype, strides);
    test->map.code[load].lane = BK_F32;
    return load;
}

static int add_uniform(Case *test, DType dtype, double value) {
    return add_input(test, dtype, INTS(0, 0), value, value);
}
static int apply(Case *test, Code code, int a, int b) { return test_code(&test->map, code, a, b, 0); }
static int number(Case *test, double value) { return test_constant(&test->map, BK_F32, value); }

static int cast(Case *test, int value, DType dtype) {
    const int position = apply(test, CODE_CAST, value, dtype);
    test->map.code[position].lane = BK_F32;
    return position;
}

static int clip(Case *test, int value, double low, double high) {
    const int lower = number(test, low);
    return test_code(&test->map, CODE_CLIP, value, lower, number(test, high));
}

// Ties of each narrow type, the ends of their ranges, and any bits at all.
static float awkward_value(void) {
    static const float special[] = {0,        1,     0.5F,     127.5F,       128.5F,      254.5F,  255.5F,  256,
                                    32767.5F, 65504, 65520,    0x1p31F,      0x1p40F,     0x1p63F, FLT_MAX, FLT_MIN,
                                    0x1p-25F, NAN,   0x1p-24F, FLT_TRUE_MIN, 0x1.8p-133F, INFINITY};
    uint32_t bits = (uint32_t)random_int(0, UINT32_MAX);
    switch (random_int(0, 4)) {
    case 0:
        return special[random_int(0, COUNT_OF(special) - 1)] * (float)PICK(-1, 1);
    case 1:
        return (float)random_int(-1200, 1200) / 4;
    case 2:
        bits = (bits & 0xffff0000) + (uint32_t)PICK(0x7fff, 0x8000, 0x8001, 0x1000, 0x3000, 0xffff);
        break;
    default:
        break;
    }
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int add_awkward_input(Case *test, DType dtype) {
    void *data = test->data[test->map.input_count];
    const int load = add_input(test, dtype, NULL, 0, 0);
    for (int i = 0; i < COUNT; i++)
        if (dtype == BK_F32)
            ((float *)data)[i] = awkward_value();
        else
            ((uint32_t *)data)[i] = (uint32_t)random_int(0, UINT32_MAX) & (dtype == BK_BOOL ? 0x01038100 : UINT32_MAX);
    return load;
}

// ---- Running ----

// From right to left and bottom to top, so that a tile which writes past its end spoils one that is done.
static void run_in_tiles(const Program *program, const Span *hoisted, Tally tally, int64_t columns, int64_t fold) {
    for (int64_t end = ROWS, rows; end > 0; end -= rows) {
        rows = random_int(1, MIN(end, 13));
        for (int64_t right = columns, width; right > 0; right -= width) {
            width = fold > 1 ? columns : random_int(1, right);
            MapTile tile = {end - rows, rows, 1, right - width, width, fold, .tally = tally};
            tile.target = span_from(hoisted[program->input_count], tile.row, tile.column);
            run_tile(program, hoisted, &tile);
        }
    }
}

// Gives whether the program was a single pass of generated code, or could not have been.
static bool run_case(Case *test) {
    static Frame frame;
    const Map *map = &test->map;
    static Cell cells[MOMENT_PLANES * COLUMNS];
    const Tally tally = {cells, COLUMNS};
    const int64_t columns = map->shape[1], fold = columns < WIDEST_VECTOR ? 4 : 1;
    AccessPattern access = {.generate = true, .flushes_subnormals = test->flushes, .in_tiles = test->in_tiles};
    Arg args[MOST_OPERANDS];
    for (int i = 0; i < map_operand_count(map); i++) {
        const int64_t *strides = map->operands[i].strides;
        access.levels[i] = (strides[0] ? LEVEL_ROW : 0) | (strides[1] ? LEVEL_COLUMN : 0);
        access.dense_columns[i] = strides[1] == 1;
        frame.spans[i] = operand_span(&map->operands[i], strides[0], strides[1]);
        frame.spans[i].at = args[i].pointer = test->data[i];
    }
    const InstructionSet *set;
    Program *program;
    must(choose_instruction_set(&set));
    must(program_new(map, &access, set, &program));
    frame_start(&frame, program, columns * fold);
    run_level(&frame, LEVEL_UNIFORM, 1, 1);
    run_level(&frame, LEVEL_COLUMN, fold, columns);
    tally_clear(program, tally, columns * fold);
    run_in_tiles(program, frame.spans, tally, columns, fold);
    tally_unfold(program, tally, columns * fold, columns);
    tally_store(program, tally, columns, frame.spans);
    const bool is_one_pass = program->is_one_pass || !set->generated_bytes;
    program_free(program);
    FOR_OUTPUTS(i, map) args[i].pointer = test->wanted[i - map->input_count];
    must(reference_map(map, args));
    return is_one_pass;
}

typedef struct {
    bool is_one_pass;
    double worst;  // in units of the last place of bf16 or an integer
    double missed; // the share of the results that differ at all
} Outcome;

static Outcome outcome_of(Case *test, int value, DType dtype) {
    test_output(&test->map, value, dtype, REDUCE_NONE, NULL);
    Outcome outcome = {run_case(test)};
    const int64_t count = ROWS * test->map.shape[1];
    for (int64_t i = 0; i < count; i++) {
        const double got = load_float(test->data[test->map.input_count], dtype, i),
                     wanted = load_float(test->wanted[0], dtype, i);
        const bool may_flush = test->flushes && got == 0 && fabs(wanted) <= FLT_MIN;
        if (may_flush ||
            (isnan(wanted) ? isnan(got)
                           : got == wanted && (test->zeros_are_equal || !signbit(got) == !signbit(wanted))))
            continue;
        const double size = fmax(fmax(fabs(got), fabs(wanted)), FLT_MIN);
        const double error = fabs(got - wanted) / (dtype_is_float(dtype) ? exp2(logb(size) - 7) : 1);
        if (!(error <= 1))
            TAP_NOTE("element %d is %a, not %a", (int)i, got, wanted);
        outcome.worst = fmax(outcome.worst, isnan(error) ? INFINITY : error);
        outcome.missed += 1 / (double)count;
        if (outcome.worst > 1)
            break;
    }
    return outcome;
}

static bool is_exact(Case *test, int value, DType dtype) {
    const Outcome outcome = outcome_of(test, value, dtype);
    if (outcome.missed > 0 || !outcome.is_one_pass)
        note_map(&test->map);
    return outcome.missed == 0 && outcome.is_one_pass;
}

// ---- The cases ----

static const DType stored_types[] = {BK_F32, BK_BF16, BK_F16, BK_U8, BK_I8, BK_BOOL};

static void check_conversions(DType from) {
    bool exact = true;
    for (int i = 0; i < COUNT_OF(stored_types); i++)
        for (int flushes = 0; flushes < 2 && stored_types[i] != from; flushes++) {
            Case *test = case_new(COLUMNS, flushes);
            exact &= is_exact(test, add_awkward_input(test, from), stored_types[i]);
        }
    tap_ok(exact, "%s converts exactly, in one pass", dtype_name(from));
}

static void check_casts(DType dtype, bool flushes) {
    Case *test = case_new(COLUMNS, flushes);
    bool exact = is_exact(test, cast(test, add_awkward_input(test, BK_F32), dtype), BK_F32);
    // Where a bound falls between two values of the type, or the bounds are reversed, the first cast matters.
    static const double bounds[][2] = {{0, 6}, {0, 255}, {-128, 127}, {0.3, 100.7}, {5.01, -3}, {-1e6, 1e6}};
    for (int i = 0; i < COUNT_OF(bounds); i++)
        for (int turn = 0; turn < 3; turn++) {
            test = case_new(COLUMNS, false);
            const int x = add_awkward_input(test, BK_F32);
            test->zeros_are_equal = turn == 0 && dtype_is_float(dtype); // a clip may see a number that rounds to -0
            const int inner = turn == 0 ? cast(test, x, dtype) : turn == 1 ? apply(test, CODE_ROUND, x, 0) : x;
            const int last = cast(test, clip(test, inner, bounds[i][0], bounds[i][1]), dtype);
            exact &= is_exact(test, last, flushes ? BK_F32 : dtype);
        }
    tap_ok(exact, "casts to %s are exact%s", dtype_name(dtype), flushes ? ", but for subnormal numbers" : "");
}

// As the gradient of a clipped activation makes them, on values that lie next to where the rounding changes.
static bool compares_exactly(float low, float high, bool clips, bool is_upper) {
    Case *test = case_new(COLUMNS, false);
    const int x = add_awkward_input(test, BK_F32);
    for (int i = 0; i < COUNT; i += 2) {
        uint32_t bits;
        memcpy(&bits, i % 4 ? &low : &high, sizeof bits);
        bits += (uint32_t)(PICK(-1, 1) * PICK(0, 1, 0x7fff, 0x8000, 0x8001, 0x10000));
        memcpy((float *)test->data[0] + i, &bits, sizeof bits);
    }
    test->in_tiles = false; // or the sign of a subnormal number would be tested before it is rounded
    const int y = cast(test, clips ? clip(test, x, low, high) : x, BK_BF16),
              bound = number(test, is_upper ? high : low);
    return is_exact(test, is_upper ? apply(test, CODE_LE, bound, y) : apply(test, CODE_LE, y, bound), BK_F32);
}

static void check_rounded_comparisons(void) {
    static const float bounds[][2] = {{0, 6},       {-0.0F, 6.03125F},           {-6.03125F, -1}, {-1, 0}, {1, 1.001F},
                                      {0.9999F, 1}, {-0x1.fep127F, 0x1.fep127F}, {0.3F, INFINITY}};
    bool exact = true;
    for (int i = 0; i < 4 * COUNT_OF(bounds); i++)
        exact &= compares_exactly(bounds[i / 4][0], bounds[i / 4][1], i & 1, i & 2);
    tap_ok(exact, "a value that is rounded to bf16 compares exactly with a constant");
}

static int quantize(Case *test, int value, int scale, int zero, DType dtype) {
    const int steps = apply(test, CODE_ROUND, apply(test, CODE_DIV, value, scale), 0);
    return clip(test, apply(test, CODE_ADD, steps, zero), (double)dtype_lowest(dtype), (double)dtype_highest(dtype));
}

static int requantize(Case *test, int value, int scale, int zero, DType dtype) {
    const int byte = cast(test, quantize(test, value, scale, zero, dtype), dtype);
    return apply(test, CODE_MUL, apply(test, CODE_SUB, byte, zero), scale);
}

static void check_quantizing(DType dtype, int64_t columns) {
    bool exact = true;
    for (int turn = 0; turn < 9; turn++) {
        Case *test = case_new(columns, false);
        const int x = add_awkward_input(test, BK_F32), scale = add_uniform(test, BK_F32, turn % 2 ? 0.5 : 1e-39);
        const int zero = turn < 3   ? add_uniform(test, dtype, 77)
                         : turn < 6 ? add_input(test, dtype, INTS(0, 1), 0, 255)
                                    : number(test, 3);
        if (turn % 3 == 0)
            exact &= is_exact(test, quantize(test, x, scale, zero, dtype), dtype);
        else if (turn % 3 == 1)
            exact &= is_exact(test, requantize(test, x, scale, zero, dtype), BK_F32);
        else
            exact &= is_exact(test,
                              quantize(test, apply(test, CODE_ABS, requantize(test, x, scale, zero, dtype), 0),
                                       number(test, 0.75), zero, dtype),
                              dtype);
    }
    tap_ok(exact, "quantising to %s is exact in rows of %d", dtype_name(dtype), (int)columns);
}

typedef enum { EXPONENTIAL, SIGMOID, SILU, TANH, ERF, HARDSWISH, QUOTIENT, FUNCTION_COUNT } Function;
static const char *const function_names[] = {"exp", "sigmoid", "SiLU", "tanh", "erf", "hardswish", "a quotient"};

static int apply_function(Case *test, Function function, int x, int by_column) {
    static const Code codes[] = {
        [EXPONENTIAL] = CODE_EXP, [SIGMOID] = CODE_SIGMOID, [TANH] = CODE_TANH, [ERF] = CODE_ERF};
    if (function == SILU)
        return apply(test, CODE_MUL, x, apply(test, CODE_SIGMOID, x, 0));
    if (function == QUOTIENT)
        return apply(test, CODE_DIV, x, by_column);
    if (function != HARDSWISH)
        return apply(test, codes[function], x, 0);
    const int product = apply(test, CODE_MUL, x, clip(test, apply(test, CODE_ADD, x, number(test, 3)), 0, 6));
    return apply(test, CODE_DIV, product, number(test, 6));
}

static void check_coarse(Function function, DType dtype, bool flushes) {
    Case *test = case_new(COLUMNS, flushes);
    const int x = add_input(test, BK_F32, NULL, -9, 9), divisor = add_input(test, BK_F32, INTS(0, 1), 0.5, 3);
    const int scale = add_uniform(test, BK_F32, 0.037), zero = add_uniform(test, BK_U8, 30);
    static const float extremes[] = {INFINITY, -INFINITY, NAN,   0,      -0.0F,  88,     -80,
                                     200,      -200,      1e30F, -1e30F, 1e-30F, -1e-30F};
    memcpy(test->data[0], extremes, sizeof extremes);
    const int y = apply_function(test, function, x, divisor);
    const Outcome outcome = outcome_of(test, dtype == BK_U8 ? quantize(test, y, scale, zero, dtype) : y, dtype);
    tap_ok(outcome.is_one_pass && outcome.worst <= 1 && outcome.missed < 0.01,
           "%s to %s%s is one pass, and off by a unit in under 1%% of its results (%.2f%%)", function_names[function],
           dtype_name(dtype), flushes ? ", flushing," : "", 100 * outcome.missed);
}

// As a quantised file spells SiLU out. The sums of a convolution or a stored byte decide the result.
static int quantized_silu(Case *test, DType from, DType dtype) {
    const int source = add_input(test, from, NULL, -300, 300), zero = add_uniform(test, dtype, 100);
    const int scale = add_uniform(test, BK_F32, 0.043), gate_scale = add_uniform(test, BK_F32, 1 / 155.0);
    const int scaled = apply(test, CODE_MUL, apply(test, CODE_SUB, source, zero), scale);
    const int x = from == dtype ? scaled : requantize(test, scaled, scale, zero, dtype);
    const int gate = requantize(test, apply(test, CODE_SIGMOID, x, 0), gate_scale, zero, dtype);
    return quantize(test, apply(test, CODE_MUL, x, gate), scale, zero, dtype);
}

static void check_chain(DType from, DType dtype, int64_t columns) {
    bool close = true;
    for (int turn = 0; turn < 8; turn++) {
        Case *test = case_new(columns, false);
        const int byte = quantized_silu(test, from, dtype);
        const Outcome outcome =
            turn % 2 ? outcome_of(test, byte, dtype) : outcome_of(test, cast(test, byte, dtype), BK_BF16);
        close &= outcome.is_one_pass && outcome.worst <= 1 && outcome.missed < 0.01;
    }
    tap_ok(close, "a quantised SiLU from %s to %s in rows of %d", dtype_name(from), dtype_name(dtype), (int)columns);
}

// As the layer before a squeeze-and-excite block gives it. It is checked against what the same run has stored.
static void check_mean(DType dtype, int64_t columns, bool flushes) {
    Case *test = case_new(columns, flushes);
    const int y = dtype_is_float(dtype) ? apply(test, CODE_RELU, add_input(test, BK_F32, NULL, -1, 3), 0)
                                        : quantized_silu(test, BK_I32, dtype);
    test_output(&test->map, y, dtype, REDUCE_NONE, NULL);
    test_output(&test->map, cast(test, y, dtype), BK_F32, REDUCE_MEAN, INTS(0, 1));
    run_case(test);
    double worst = 0;
    for (int64_t column = 0; column < columns; column++) {
        double sum = 0;
        for (int64_t row = 0; row < ROWS; row++)
            sum += load_float(test->data[test->map.input_count], dtype, row * columns + column);
        const double error = fabs(load_float(test->data[test->map.input_count + 1], BK_F32, column) * ROWS / sum - 1);
        worst = error <= worst ? worst : isnan(error) ? INFINITY : error;
    }
    tap_ok(worst <= 2 * FLT_EPSILON, "the means of %d columns of %s%s", (int)columns, dtype_name(dtype),
           flushes ? ", flushing" : "");
}

int main(void) {
    require_backend("cpu");
    FOR_DTYPES (dtype) {
        if (dtype_size(dtype) <= 4)
            check_conversions(dtype);
    }
    for (int flushes = 0; flushes < 2; flushes++) {
        for (int i = 1; i < COUNT_OF(stored_types); i++)
            check_casts(stored_types[i], flushes);
        for (Function function = 0; function < FUNCTION_COUNT; function++) {
            check_coarse(function, BK_BF16, flushes);
            check_coarse(function, BK_U8, flushes);
        }
    }
    check_rounded_comparisons();
    for (int turn = 0; turn < 4; turn++) {
        const DType dtype = turn % 2 ? BK_I8 : BK_U8;
        const int64_t columns = turn < 2 ? COLUMNS : 11;
        check_quantizing(dtype, columns);
        check_chain(BK_I32, dtype, columns);
        check_chain(dtype, dtype, columns);
        check_mean(dtype, columns, false);
        check_mean(BK_BF16, columns, turn % 2);
    }
    return tap_done();
}
