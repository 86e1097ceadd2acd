#include "tests/backend/harness/layers.h"

int channel_input(Map *map, DType dtype) { return test_input(map, OPERAND_MEMORY, dtype, INTS(0, 1)); }

Map make_offer(Offer offer, const View *view, int64_t channels) {
    const DType dtype = view->dtype;
    Map map = test_map(2, INTS(shape_product(view->shape, view->rank) / channels, channels));
    int y = test_input(&map, OPERAND_MEMORY, dtype, NULL);
    if (offer == BIAS_RESIDUAL_RELU) {
        y = test_code(&map, CODE_ADD, y, channel_input(&map, dtype), 0);
        y = test_code(&map, CODE_ADD, y, test_input(&map, OPERAND_MEMORY, dtype, NULL), 0);
        y = test_code(&map, CODE_RELU, y, 0, 0);
    } else if (offer == LEAKY) {
        const int scaled = test_code(&map, CODE_MUL, y, channel_input(&map, dtype), 0);
        y = test_code(&map, CODE_SELECT, test_code(&map, CODE_LT, y, test_constant(&map, dtype_lane(dtype), 0), 0),
                      scaled, y);
    } else if (offer == SCALED) {
        y = test_code(&map, CODE_MUL, y, channel_input(&map, dtype), 0);
        y = test_code(&map, CODE_ADD, y, channel_input(&map, dtype), 0);
    } else if (offer == MASKED_SUMS) {
        const int other = test_input(&map, OPERAND_MEMORY, dtype, NULL),
                  zero = test_constant(&map, dtype_lane(dtype), 0);
        y = test_code(&map, CODE_SELECT, test_code(&map, CODE_LT, other, zero, 0), zero, y);
    }
    test_output(&map, y, dtype, REDUCE_NONE, NULL);
    if (offer == STATISTICS)
        test_output(&map, y, dtype, REDUCE_VARIANCE, INTS(0, 1));
    if (offer == MASKED_SUMS)
        test_output(&map, test_code(&map, CODE_ABS, y, 0, 0), dtype, REDUCE_SUM, INTS(0, 1));
    return map;
}

void scatter_input(View *x) {
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        shape[axis] = x->shape[axis] + random_int(0, 1);
    const View whole = dense_view(x->dtype, x->rank, shape);
    const int64_t spacing = PICK(1, 1, 2);
    for (int axis = 0; axis < x->rank; axis++)
        x->strides[axis] = whole.strides[axis] * spacing;
}

Geometry random_geometry(void) {
    enum { MOST_MULTIPLICATIONS = 1500000 };
    for (;;) {
        Geometry g = {.rank = (int)PICK(1, 1, 2, 2, 2, 2, 3, 3, 4, 6), .batch = PICK(1, 1, 2, 5)};
        g.groups = PICK(1, 1, 1, 1, 2, 3, 8);
        g.inputs = g.groups * PICK(1, 2, 3, 4, 7, 8, 16, 20, 32, 50, 128);
        g.outputs = g.groups * PICK(1, 2, 3, 4, 5, 8, 16, 24, 50, 64, 80, 136);
        if (random_int(0, 7) == 0) { // narrow groups that fill whole vectors
            g.inputs = g.outputs = PICK(16, 48);
            g.groups = g.inputs / PICK(2, 4, 8);
        }
        const bool pointwise = random_int(0, 5) == 0;
        int64_t work = g.batch * g.inputs * g.outputs / g.groups;
        for (int i = 0; i < g.rank; i++) {
            g.size[i] = pointwise ? 1 : PICK(1, 2, 3, 3, 5);
            g.stride[i] = pointwise ? 1 : PICK(1, 1, 1, 2, 2, 3, 7);
            g.dilation[i] = PICK(1, 1, 1, 2, 9);
            g.pad[i] = pointwise ? 0 : PICK(0, 0, 1, 2, 6);
            g.more_pad_after[i] = pointwise ? 0 : PICK(0, 0, 0, 1, 3);
            const int64_t least = (g.size[i] - 1) * g.dilation[i] + 1 - 2 * g.pad[i] - g.more_pad_after[i];
            g.extent[i] = MAX(least, 1) + random_int(0, g.rank == 1 ? 300 : g.rank == 2 ? 20 : 12 / g.rank);
            const int64_t windows = (g.extent[i] - least) / g.stride[i] + 1;
            work = MIN(work * g.size[i] * MAX(windows, g.extent[i] / g.size[i]), MOST_MULTIPLICATIONS);
        }
        if (work < MOST_MULTIPLICATIONS)
            return g;
    }
}

Job random_matmul(DType dtype) {
    int64_t batch, m, n, k;
    do {
        batch = PICK(1, 1, 1, 2, 5);
        m = PICK(1, 2, 7, 16, 33, 128, 1100);
        n = PICK(1, 3, 10, 16, 48, 65, 200);
        k = PICK(1, 3, 5, 32, 100, 600, 1500);
    } while (batch * m * n * k > 2000000);
    Job job = matmul_job(dtype, batch, m, n, k, random_int(0, 1), random_int(0, 1));
    for (int i = 0; i < 2; i++) {
        View *view = &job.views[i];
        const int64_t spacing = PICK(1, 1, 2); // a slice of a wider matrix
        view->strides[view->strides[2] == 1 ? 1 : 2] *= spacing;
        view->strides[0] *= spacing * PICK(0, 1, 1);
    }
    return job;
}

const Geometry large_layers[] = {
    {2, 1, 3, 64, .extent = {45, 46}, .size = {7, 7}, .stride = {2, 2}, .pad = {3, 3}},
    {2, 2, 128, 144, .extent = {9, 9}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}},
    {2, 1, 64, 3, .extent = {18, 17}, .size = {9, 9}, .pad = {4, 4}},
    {2, 3, 16, 96, .extent = {30, 30}},
    {2, 1, 576, 320, .extent = {5, 5}},
    {2, 1, 64, 64, 16, .extent = {19, 20}, .size = {3, 3}, .pad = {1, 1}},
    {3, 1, 1, 32, .extent = {9, 20, 20}, .size = {3, 3, 3}, .pad = {1, 1, 1}},
    {1, 1, 16, 16, .extent = {3000}, .size = {3}, .dilation = {512}, .pad = {512}},
    {2, 1, 5, 4, .extent = {3, 1300}, .size = {2, 3}, .stride = {2, 1}, .pad = {1, 1}},
    {2, 1, 2, 3, .extent = {3, 3}, .size = {2, 2}, .stride = {100000, 100000}, .pad = {100000, 100000}},
    // Mostly padding.
    {2, 37, 64, 72, .extent = {1, 1}, .size = {3, 3}, .pad = {1, 1}},
    {2, 23, 96, 40, 2, .extent = {2, 3}, .size = {3, 3}, .pad = {1, 1}},
    {2, 11, 48, 50, .extent = {4, 4}, .size = {4, 4}, .stride = {2, 2}, .pad = {2, 2}},
    {2, 1, 600, 20, .extent = {7, 7}, .size = {3, 3}, .dilation = {4, 4}, .pad = {4, 4}},
    {2, 2, 32, 16, .extent = {35, 33}, .size = {3, 3}, .dilation = {24, 24}, .pad = {24, 24}},
    {3, 6, 32, 32, .extent = {2, 2, 3}, .size = {3, 3, 3}, .pad = {1, 1, 1}},
};
const int large_layer_count = COUNT_OF(large_layers);
