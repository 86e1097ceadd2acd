// Operators that make tensors from nothing, or at random.
#include "core/onnx/operators/operator.h"

static void run_constant_of_shape(Task *task) {
    const Option *option = node_option(task->node, "value");
    const Spec to = listed_spec(task, ints_input(task, 0, NULL), BK_F32);
    Tensor *value = option ? RESHAPED(task, slot_on_device(task->scope, (Slot){option->tensor, true}, task->device), 1)
                           : task_vector(task, BK_F32, 1, &(float){0});
    if (check_shape(task->scope, value->dtype, to.rank, to.shape))
        task->out[0] =
            CALL(task, "expand", ATTRS(ints_attr("shape", to.shape, to.rank)), task_reshape(task, value, 0, NULL));
}

static void run_range(Task *task) {
    Scope *scope = task->scope;
    const DType dtype = slot_dtype(input_slot(task, 0));
    const double start = float_input_or(task, 0, 0), step = float_input_or(task, 2, 1);
    const double count = fmax(ceil((float_input_or(task, 1, 0) - start) / step), 0);
    if (!REQUIRE(scope, step != 0 && count < 0x1p48, BK_ERROR_SHAPE, "a step of %g gives too many values", step))
        return;
    const bool real = dtype_is_float(dtype);
    task->out[0] = formula_with(scope, "i, start, step: start + i * step",
                                TENSORS(positions_along(scope, task->device, 1, 0, (int64_t)count),
                                        real ? number(scope, start) : integer(scope, int_input(task, 0, 0)),
                                        real ? number(scope, step) : integer(scope, int_input(task, 2, 1))),
                                OPTIONS(.compute = real ? BK_F64 : BK_I64, .dtypes = {dtype}));
}

// By the attributes, or else like input 0.
static Spec spec_to_make(Task *task) {
    const Tensor *like = input_slot(task, 0).tensor;
    Spec spec = like ? spec_of(like) : listed_spec(task, ints_option(task, "shape"), BK_F32);
    spec.dtype = has_option(task, "dtype") ? (DType)int_option(task, "dtype")
                 : like                    ? slot_dtype(input_slot(task, 0))
                                           : BK_F32;
    spec.device = task->device;
    return spec;
}

static void run_eye_like(Task *task) {
    Scope *scope = task->scope;
    const Spec spec = spec_to_make(task);
    if (require_rank(task, input_slot(task, 0).tensor, 2, 2))
        task->out[0] = formula_with(scope, "row, column, k: column - row == k",
                                    TENSORS(positions_along(scope, task->device, 2, 0, spec.shape[0]),
                                            positions_along(scope, task->device, 2, 1, spec.shape[1]),
                                            integer(scope, int_option(task, "k"))),
                                    OPTIONS(.compute = BK_I64, .dtypes = {spec.dtype}));
}

static void run_random(Task *task) {
    const Spec spec = spec_to_make(task);
    const double low = float_option(task, "low");
    if (REQUIRE(task->scope, dtype_is_float(spec.dtype), BK_ERROR_TYPE, "it needs a floating type"))
        task->out[0] = has_option(task, "low")
                           ? draw_uniform(task->scope, &spec, low, float_option(task, "high") - low)
                           : draw_normal(task->scope, &spec, float_option(task, "mean"), float_option(task, "scale"));
}

static void run_dropout(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0);
    const bool drops = int_input(task, 2, 0) || task->training;
    const Attrs attrs = ATTRS(float_attr("p", drops ? float_input_or(task, 1, float_option(task, "ratio")) : 0));
    if (task->node->output_count == 1) {
        task->out[0] = drops ? CALL(task, "dropout", attrs, x) : x;
        return;
    }
    Tensor *kept = CALL(task, "dropout", attrs, CALL(task, "ones_like", NO_ATTRS, x));
    task->out[0] = CALL(task, "mul", NO_ATTRS, x, kept);
    task->out[1] =
        task_cast(task, CALL(task, "ne", NO_ATTRS, kept, integer(scope, 0)), task->opset < 10 ? x->dtype : BK_BOOL);
}

// A seed promises one mask, and Briki's generator would give another.
static const char *dropout_lacks(const OnnxNode *node, int opset) {
    (void)opset;
    return node_option(node, "seed") && node->input_count > 2 && node->inputs[2] != ABSENT
               ? "with a seed and training_mode"
               : NULL;
}

#define NORMAL_OPTIONS "dtype:type mean:float=0 scale:float=1"
#define UNIFORM_OPTIONS "dtype:type low:float=0 high:float=1"

const Operator making_operators[] = {
    // The loader makes this a value.
    {"Constant", NULL, "", "value:tensor value_float:float value_floats:floats value_int:int value_ints:ints"},
    {"ConstantOfShape", run_constant_of_shape, "shape!", "value:tensor"},
    {"Dropout", run_dropout, "x, ratio!?, training!?", "ratio:float=0.5 seed:int is_test:flag", .outputs = 2,
     .lacks = dropout_lacks},
    {"EyeLike", run_eye_like, "like#", "dtype:type k:int"},
    {"RandomNormal", run_random, "", NORMAL_OPTIONS " shape:ints", .random = true},
    {"RandomNormalLike", run_random, "like#", NORMAL_OPTIONS, .random = true},
    {"RandomUniform", run_random, "", UNIFORM_OPTIONS " shape:ints", .random = true},
    {"RandomUniformLike", run_random, "like#", UNIFORM_OPTIONS, .random = true},
    {"Range", run_range, "start!, limit!, step!", "stash_type:int"},
    {0},
};
