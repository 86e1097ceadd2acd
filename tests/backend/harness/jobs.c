#include "base/hash.h"
#include "tests/backend/harness/harness.h"

static uint64_t next_bits(void) {
    static uint64_t state;
    return mix_bits(state += GOLDEN_GAMMA);
}

double random_real(double low, double high) { return low + (high - low) * (double)(next_bits() >> 11) * 0x1p-53; }
int64_t random_int(int64_t low, int64_t high) { return low + (int64_t)(next_bits() % (uint64_t)(high - low + 1)); }

View dense_view(DType dtype, int rank, const int64_t *shape) {
    View view = {.dtype = (int16_t)dtype, .alignment = 16, .rank = rank};
    for (int axis = 0; axis < rank; axis++) {
        view.shape[axis] = shape[axis];
        view.strides[axis] = shape_product(shape + axis + 1, rank - axis - 1);
    }
    return view;
}

View channels_last_view(DType dtype, int rank, const int64_t *shape) {
    View view = dense_view(dtype, rank, shape);
    view.strides[1] = 1;
    for (int axis = 2; axis < rank; axis++)
        view.strides[axis] *= shape[1];
    return view;
}

Job job_new(JobKind kind) {
    const char *threads = getenv("BRIKI_NUM_THREADS");
    Job job;
    memset(&job, 0, sizeof job);
    job.kind = kind;
    job.modes.workspace_limit = 1 << 30;
    job.modes.threads = threads ? (int32_t)strtol(threads, NULL, 10) : 3;
    job.modes.winograd = 1;
    return job;
}

Job map_job(const Map *maps, int count) {
    Job job = job_new(JOB_MAP);
    job.maps = maps;
    job.map_count = count;
    return job;
}

static void set_views(Job *job, View first, View second, View third) {
    job->view_count = 3;
    job->views[0] = first;
    job->views[1] = second;
    job->views[2] = third;
}

Job window_job(JobKind kind, DType dtype, const Geometry *geometry) {
    Job job = job_new(kind);
    Window *window = &job.window;
    window->groups = MAX(geometry->groups, 1);
    const bool pools = kind == JOB_MAX_POOL || kind == JOB_MAX_POOL_GRAD;
    int64_t x_shape[MAX_RANK] = {geometry->batch, geometry->inputs};
    int64_t w_shape[MAX_RANK] = {geometry->outputs, geometry->inputs / window->groups};
    int64_t y_shape[MAX_RANK] = {geometry->batch, pools ? geometry->inputs : geometry->outputs};
    for (int axis = 0; axis < geometry->rank; axis++) {
        window->size[axis] = w_shape[2 + axis] = MAX(geometry->size[axis], 1);
        window->stride[axis] = MAX(geometry->stride[axis], 1);
        window->dilation[axis] = MAX(geometry->dilation[axis], 1);
        window->pad_before[axis] = geometry->pad[axis];
        x_shape[2 + axis] = geometry->extent[axis];
        const int64_t room = geometry->extent[axis] + 2 * geometry->pad[axis] + geometry->more_pad_after[axis] -
                             (window->size[axis] - 1) * window->dilation[axis] - 1;
        if (room < 0)
            tap_abandon("the test's window is larger than its padded input");
        y_shape[2 + axis] = room / window->stride[axis] + 1;
    }
    const int rank = geometry->rank + 2;
    const View x = channels_last_view(dtype, rank, x_shape), w = channels_last_view(dtype, rank, w_shape),
               y = channels_last_view(dtype, rank, y_shape);
    const View taps =
        channels_last_view(shape_product(window->size, geometry->rank) > 256 ? BK_I32 : BK_U8, rank, y_shape);
    if (kind == JOB_CONV)
        set_views(&job, x, w, y);
    else if (kind == JOB_CONV_DATA_GRAD)
        set_views(&job, y, w, x);
    else if (kind == JOB_CONV_WEIGHT_GRAD)
        set_views(&job, y, x, w);
    else if (kind == JOB_MAX_POOL)
        set_views(&job, x, y, taps);
    else
        set_views(&job, y, taps, x);
    return job;
}

static View matrices(DType dtype, int64_t batch, int64_t rows, int64_t columns, bool transposed) {
    return (transposed ? channels_last_view : dense_view)(dtype, 3, INTS(batch, rows, columns));
}

Job matmul_job(DType dtype, int64_t batch, int64_t m, int64_t n, int64_t k, bool a_transposed, bool b_transposed) {
    Job job = job_new(JOB_MATMUL);
    set_views(&job, matrices(dtype, batch, m, k, a_transposed), matrices(dtype, batch, k, n, b_transposed),
              matrices(dtype, batch, m, n, false));
    return job;
}

Map test_map(int rank, const int64_t *shape) {
    Map map;
    memset(&map, 0, sizeof map);
    map.rank = rank;
    memcpy(map.shape, shape, (size_t)rank * sizeof *shape);
    return map;
}

Map test_offer(const View *view) {
    const int64_t channels = view->shape[view->strides[1] == 1 ? 1 : view->rank - 1];
    return test_map(2, INTS(shape_product(view->shape, view->rank) / channels, channels));
}

static Operand *add_operand(Map *map, OperandKind kind, DType dtype, const int64_t *strides) {
    Operand *operand = &map->operands[map_operand_count(map)];
    const View dense = dense_view(dtype, map->rank, map->shape);
    operand->kind = (uint8_t)kind;
    operand->dtype = (uint8_t)dtype;
    operand->alignment = 16;
    if (kind != OPERAND_SCALAR)
        memcpy(operand->strides, strides ? strides : dense.strides, (size_t)map->rank * sizeof *strides);
    return operand;
}

static int add_instruction(Map *map, Code code, DType lane, int a, int b, int c) {
    map->code[map->length] = (Instruction){(uint8_t)code, (uint8_t)lane, (uint16_t)a, (uint16_t)b, (uint16_t)c};
    return map->length++;
}

int test_input(Map *map, OperandKind kind, DType dtype, const int64_t *strides) {
    add_operand(map, kind, dtype, strides);
    return add_instruction(map, CODE_LOAD, dtype_lane(dtype), map->input_count++, 0, 0);
}

int test_constant(Map *map, DType lane, double constant) {
    const int position = add_instruction(map, CODE_CONSTANT, dtype_lane(lane), 0, 0, 0);
    map->code[position].constant = constant;
    return position;
}

int test_code(Map *map, Code code, int a, int b, int c) {
    const DType lane = code == CODE_CAST ? dtype_lane(b) : code == CODE_UNIFORM ? BK_F32 : map->code[a].lane;
    return add_instruction(map, code, lane, a, b, c);
}

void test_output(Map *map, int value, DType dtype, Reduce reduce, const int64_t *strides) {
    Operand *operand = add_operand(map, OPERAND_MEMORY, dtype, strides);
    operand->value = value;
    operand->reduce = (uint8_t)reduce;
    map->output_count++;
}
