#include "tests/backend/harness/row_maps.h"

const char *const row_form_names[] = {"norm", "norm gradient", "softmax", "rolled windows"};

enum { HEIGHT = 6, WIDTH = 4 };

static int input(Map *map, DType dtype, const int64_t *strides) {
    return test_input(map, OPERAND_MEMORY, dtype, strides);
}
static int apply(Map *map, Code code, int a, int b) { return test_code(map, code, a, b, 0); }

// A residual sum is stored too, and so are the statistics.
static void add_norm(Map *map, DType dtype) {
    const DType lane = dtype_lane(dtype);
    const int x = input(map, dtype, NULL), residual = input(map, dtype, NULL), weight = input(map, lane, INTS(0, 1));
    const int sum = apply(map, CODE_ADD, x, residual), mean = apply(map, CODE_ROW, sum, REDUCE_MEAN);
    const int variance = apply(map, CODE_ROW, sum, REDUCE_VARIANCE);
    const int scale = apply(map, CODE_RSQRT, apply(map, CODE_ADD, variance, test_constant(map, lane, 0.125)), 0);
    const int normal = apply(map, CODE_MUL, apply(map, CODE_SUB, sum, mean), scale);
    test_output(map, sum, dtype, REDUCE_NONE, NULL);
    test_output(map, apply(map, CODE_MUL, normal, weight), dtype, REDUCE_NONE, NULL);
    test_output(map, mean, lane, REDUCE_NONE, INTS(1, 0));
    test_output(map, variance, lane, REDUCE_NONE, INTS(1, 0));
}

static void add_norm_gradient(Map *map, DType dtype) {
    const DType lane = dtype_lane(dtype);
    const int dy = input(map, dtype, NULL), x = input(map, lane, NULL), mean = input(map, lane, INTS(1, 0));
    const int weight = input(map, lane, INTS(0, 1));
    const int share = test_constant(map, lane, 1 / (double)map->shape[1]);
    const int centred = apply(map, CODE_SUB, x, mean), scaled = apply(map, CODE_MUL, dy, weight);
    const int moment = apply(map, CODE_ROW, apply(map, CODE_MUL, scaled, centred), REDUCE_SUM);
    const int dx = apply(map, CODE_SUB, scaled, apply(map, CODE_MUL, centred, apply(map, CODE_MUL, moment, share)));
    test_output(map, apply(map, CODE_MUL, dy, centred), lane, REDUCE_SUM, INTS(0, 1));
    test_output(map, dx, lane, REDUCE_NONE, NULL);
    test_output(map, dx, dtype, REDUCE_NONE, NULL);
    test_output(map, dx, dtype, REDUCE_SUM, INTS(0, 1));
}

// The input's rows have gaps, so they are not aligned, and the output is dropped out.
static void add_softmax(Map *map, DType dtype) {
    const int x = input(map, dtype, INTS(map->shape[1] + 1, 1));
    const int key = test_input(map, OPERAND_SCALAR, BK_I64, NULL), at = test_input(map, OPERAND_INDEX, BK_I64, NULL);
    const int drawn = apply(map, CODE_UNIFORM, key, at);
    map->code[drawn].lane = (uint8_t)dtype_lane(dtype);
    const int power = apply(map, CODE_EXP, apply(map, CODE_SUB, x, apply(map, CODE_ROW, x, REDUCE_MAX)), 0);
    const int y = apply(map, CODE_DIV, power, apply(map, CODE_ROW, power, REDUCE_SUM));
    test_output(map, apply(map, CODE_MUL, y, drawn), dtype, REDUCE_NONE, NULL);
    test_output(map, apply(map, CODE_ROW, x, REDUCE_MIN), dtype, REDUCE_NONE, INTS(1, 0));
}

// Reads and writes windows of 3 by 2 rows of the rolled image.
static void add_rolled_windows(Map *map, DType dtype, int64_t images, int64_t length) {
    *map = test_map(5, INTS(images * 2, 3, 2, 2, length));
    const int64_t *windows = INTS(12 * length, 2 * length, 6 * length, length, 1);
    const int x = input(map, dtype, windows), residual = input(map, dtype, NULL);
    const int sum = apply(map, CODE_ADD, x, residual), mean = apply(map, CODE_ROW, sum, REDUCE_MEAN);
    test_output(map, sum, dtype, REDUCE_NONE, NULL);
    test_output(map, apply(map, CODE_SUB, sum, mean), dtype, REDUCE_NONE, windows);
    test_output(map, mean, dtype_lane(dtype), REDUCE_NONE, INTS(12, 4, 2, 1, 0));
    map->operands[0].rotated = map->operands[3].rotated = map->operands[4].rotated = true;
}

Job row_map_job(Map *map, RowForm form, DType dtype, int64_t images, int64_t length) {
    *map = test_map(2, INTS(images * HEIGHT * WIDTH, length));
    Job job = map_job(map, 1);
    job.kind = JOB_ROW_MAP;
    if (form == ROWS_ROLLED_WINDOWS) {
        add_rolled_windows(map, dtype, images, length);
        job.rotations = (Rotations){2, {{WIDTH, 3}, {HEIGHT * WIDTH, WIDTH}}};
    } else {
        (form == ROWS_NORM ? add_norm : form == ROWS_SOFTMAX ? add_softmax : add_norm_gradient)(map, dtype);
    }
    return job;
}
