// Maps, interpreted one element at a time. The f32 lane computes in double and rounds after each instruction.
#include <math.h>
#include <stdlib.h>

#include "backends/common/scalar.h"
#include "backends/reference/reference.h"
#include "backends/rows.h"

typedef uint64_t wide;
typedef double real;

typedef struct {
    bool is_integer;
    int64_t integer;
    double real;
} Value;

static Value of_integer(int64_t integer) { return (Value){true, integer, (double)integer}; }
static Value of_real(double number) { return (Value){false, 0, number}; }

static Value in_lane(Value value, DType lane) {
    if (lane == BK_I64)
        return value.is_integer ? value : of_integer(float_to_int(value.real));
    return of_real(lane == BK_F32 ? (float)value.real : value.real);
}

static Value load(const void *array, DType dtype, int64_t offset) {
    return dtype_is_float(dtype) ? of_real(load_float(array, dtype, offset))
                                 : of_integer(load_int(array, dtype, offset));
}

static void store(void *array, DType dtype, int64_t offset, Value value) {
    if (value.is_integer)
        store_int(array, dtype, offset, value.integer);
    else
        store_float(array, dtype, offset, value.real);
}

static Value read_operand(const Operand *operand, Arg arg, int64_t offset) {
    if (operand->kind == OPERAND_MEMORY)
        return load(arg.pointer, operand->dtype, offset);
    if (operand->kind == OPERAND_INDEX)
        return of_integer((int64_t)((wide)arg.integer + (wide)offset));
    return operand->dtype == BK_F64 ? of_real(arg.real) : of_integer(arg.integer);
}

static Value rounded(Value value, DType dtype) {
    Arg element;
    store(&element, dtype, 0, value);
    return load(&element, dtype, 0);
}

double reference_float_instruction(int code, double a, double b, double c) {
    switch (code) {
#define ROW(CODE, name, arity, floating, integer, gradients)                                                           \
    case CODE_##CODE:                                                                                                  \
        return (floating);
        INSTRUCTIONS(ROW) // NOLINT(bugprone-branch-clone)
#undef ROW
    default:
        return NAN;
    }
}

static int64_t integer_instruction(int code, int64_t a, int64_t b, int64_t c) {
    switch (code) {
#define ROW(CODE, name, arity, floating, integer, gradients)                                                           \
    case CODE_##CODE:                                                                                                  \
        return (int64_t)(integer);
        INSTRUCTIONS(ROW) // NOLINT(bugprone-branch-clone)
#undef ROW
    default:
        return 0;
    }
}

// Where an element is: `[0]` for plain operands, and `[1]` for rotated ones.
typedef const int64_t *const Indices[2];

// Runs the first `length` instructions. The value of each CODE_ROW among them is there already.
static bk_error *evaluate(const Map *map, const Arg *args, Indices indices, int length, Value *values) {
    for (int i = 0; i < length; i++) {
        const Instruction *step = &map->code[i];
        const int arity = code_arity(step->code);
        const Value none = {0}, a = arity > 0 ? values[step->a] : none, b = arity > 1 ? values[step->b] : none,
                    c = arity > 2 ? values[step->c] : none;
        Value value;
        switch (step->code) {
        case CODE_LOAD: {
            const Operand *operand = &map->operands[step->a];
            value =
                read_operand(operand, args[step->a], offset_of(indices[operand->rotated], operand->strides, map->rank));
            break;
        }
        case CODE_ROW:
            continue;
        case CODE_CONSTANT:
            value = of_real(step->constant);
            break;
        case CODE_CAST:
            value = rounded(a, step->b);
            break;
        case CODE_UNIFORM:
            value = of_real(step->lane == BK_F64 ? random_uniform_f64(a.integer, b.integer)
                                                 : random_uniform_f32(a.integer, b.integer));
            break;
        case CODE_CHECK:
            if (a.integer < 0 || a.integer >= b.integer)
                return index_fault(a.integer, b.integer);
            value = a;
            break;
        default:
            value = step->lane == BK_I64 ? of_integer(integer_instruction(step->code, a.integer, b.integer, c.integer))
                                         : of_real(reference_float_instruction(step->code, a.real, b.real, c.real));
        }
        values[i] = in_lane(value, step->lane);
    }
    return NULL;
}

typedef struct {
    int64_t count;
    Value value;               // the integer sum, or the extreme
    long double sum;           // of floats
    long double mean, squares; // by Welford's method
} Total;

static void accumulate(Total *total, int reduce, Value next) {
    const int code = reduce == REDUCE_MAX ? CODE_MAXIMUM : reduce == REDUCE_MIN ? CODE_MINIMUM : CODE_ADD;
    if (!total->count++)
        total->value = next;
    else if (next.is_integer)
        total->value = of_integer(integer_instruction(code, total->value.integer, next.integer, 0));
    else
        total->value = of_real(reference_float_instruction(code, total->value.real, next.real, 0));
    total->sum += next.real;
    if (reduce == REDUCE_MEAN || reduce == REDUCE_VARIANCE) {
        const long double deviation = next.real - total->mean;
        total->mean += deviation / total->count;
        total->squares += deviation * (next.real - total->mean);
    }
}

static Value finish(const Total *total, int reduce) {
    if (reduce == REDUCE_MEAN)
        return of_real((double)(isfinite(total->sum) ? total->mean : total->sum));
    if (reduce == REDUCE_VARIANCE)
        return of_real((double)(total->squares / total->count));
    return reduce == REDUCE_SUM && !total->value.is_integer ? of_real((double)total->sum) : total->value;
}

// Runs the elements that share one position on the axes that are kept.
static bk_error *run_group(const Map *map, const Arg *args, const int64_t *kept, const int64_t *reduced_shape) {
    const Operand *outputs = map->operands + map->input_count;
    const Arg *results = args + map->input_count;
    Value values[MAP_MAX_CODE];
    Total totals[MAP_MAX_OPERANDS];
    memset(totals, 0, (size_t)map->output_count * sizeof *totals);
    FOR_INDEX(index, reduced_shape, map->rank) {
        int64_t at[MAX_RANK];
        for (int axis = 0; axis < map->rank; axis++)
            at[axis] = kept[axis] + index[axis];
        TRY(evaluate(map, args, (Indices){at, at}, map->length, values));
        for (int i = 0; i < map->output_count; i++) {
            const Operand *out = &outputs[i];
            if (out->reduce)
                accumulate(&totals[i], out->reduce, values[out->value]);
            else
                store(results[i].pointer, out->dtype, offset_of(at, out->strides, map->rank), values[out->value]);
        }
    }
    for (int i = 0; i < map->output_count; i++)
        if (outputs[i].reduce)
            store(results[i].pointer, outputs[i].dtype, offset_of(kept, outputs[i].strides, map->rank),
                  finish(&totals[i], outputs[i].reduce));
    return NULL;
}

static bool is_reduced(const Map *map, int axis) {
    for (int i = map->input_count; i < map_operand_count(map); i++)
        if (map->operands[i].reduce)
            return map->operands[i].strides[axis] == 0;
    return false;
}

bk_error *reference_map(const Map *map, const Arg *args) {
    int64_t kept_shape[MAX_RANK], reduced_shape[MAX_RANK];
    for (int axis = 0; axis < map->rank; axis++) {
        kept_shape[axis] = is_reduced(map, axis) ? 1 : map->shape[axis];
        reduced_shape[axis] = map->shape[axis] / kept_shape[axis];
    }
    FOR_INDEX(kept, kept_shape, map->rank) { TRY(run_group(map, args, kept, reduced_shape)); }
    return NULL;
}

// ---- Row maps ----

// Stores a row's outputs. Those that are reduced go into `sums`, which has a row of totals for each output.
static bk_error *run_row(const Job *job, const Arg *args, int64_t row, Value *results, Total *sums) {
    const Map *map = job->maps;
    const int last = map->rank - 1;
    const int64_t length = row_length(map);
    int64_t plain[MAX_RANK], rotated[MAX_RANK];
    row_index(map, row, plain);
    row_index(map, rotated_row(&job->rotations, row), rotated);
    Indices indices = {plain, rotated};
    Value values[MAP_MAX_CODE];
    for (int i = 0; i < map->length; i++) {
        const Instruction *step = &map->code[i];
        if (step->code != CODE_ROW)
            continue;
        Total total = {0};
        for (int64_t column = 0; column < length; column++) {
            plain[last] = rotated[last] = column;
            TRY(evaluate(map, args, indices, step->a + 1, values));
            accumulate(&total, step->b, values[step->a]);
        }
        values[i] = in_lane(finish(&total, step->b), step->lane);
    }
    for (int64_t column = 0; column < length; column++) {
        plain[last] = rotated[last] = column;
        TRY(evaluate(map, args, indices, map->length, values));
        FOR_OUTPUTS(i, map) results[(i - map->input_count) * length + column] = values[map->operands[i].value];
    }
    FOR_OUTPUTS(i, map)
    for (int64_t column = 0; column < length; column++) {
        const Operand *out = &map->operands[i];
        const int64_t at = (i - map->input_count) * length + column;
        plain[last] = rotated[last] = column;
        if (out->reduce)
            accumulate(&sums[at], out->reduce, results[at]);
        else
            store(args[i].pointer, out->dtype, offset_of(indices[out->rotated], out->strides, map->rank), results[at]);
    }
    return NULL;
}

bk_error *reference_row_map(const Job *job, const Arg *args) {
    const Map *map = job->maps;
    const int64_t length = row_length(map);
    Value *results = calloc((size_t)(map->output_count * length), sizeof *results);
    Total *sums = calloc((size_t)(map->output_count * length), sizeof *sums);
    bk_error *error = results && sums ? NULL : out_of_memory();
    for (int64_t row = 0; row < row_count(map) && results && sums && !error; row++)
        error = run_row(job, args, row, results, sums);
    FOR_OUTPUTS(i, map)
    for (int64_t column = 0; column < length && map->operands[i].reduce && sums && !error; column++)
        store(args[i].pointer, map->operands[i].dtype, column * map->operands[i].strides[map->rank - 1],
              finish(&sums[(i - map->input_count) * length + column], map->operands[i].reduce));
    free(results);
    free(sums);
    return error;
}
