// GridSample, as a weighted sum of gathers: one for each corner of the cell that a point lies in.
#include "core/onnx/operators/operator.h"

enum { NEAREST = 2 }; // after the two names of the linear mode
enum { ZEROS, BORDER, REFLECTION };

// One of the elements that a point lies between, along one axis.
typedef struct {
    Tensor *index, *weight;
} Tap;

// From [-1, 1] to positions among `extent` elements. Zero padding leaves them outside.
static Tensor *positions_of(Task *task, Tensor *coordinates, int64_t extent) {
    Scope *scope = task->scope;
    const bool corners = int_option(task, "align_corners");
    const int64_t padding = int_option(task, "padding_mode");
    Tensor *low = number(scope, corners ? 0 : -0.5), *span = number(scope, (double)(extent - corners));
    Tensor *at = FORMULA(scope, "g, low, span: low + (g + 1) * span / 2", coordinates, low, span);
    if (padding == REFLECTION && extent > 1)
        at = FORMULA(scope, "at, low, span: d = at - low; low + abs(d - 2 * span * round(d / (2 * span)))", at, low,
                     span);
    return padding == ZEROS ? at : FORMULA(scope, "at, last: clip(at, 0, last)", at, number(scope, (double)extent - 1));
}

static Tap tap_at(Task *task, Tensor *at, int64_t extent, bool nearest, int side) {
    Scope *scope = task->scope;
    Tensor *last = number(scope, (double)extent - 1);
    Tensor *cell =
        FORMULA(scope, nearest ? "at, side: round(at) + side" : "at, side: floor(at) + side", at, number(scope, side));
    Tensor *share =
        nearest ? number(scope, 1) : FORMULA(scope, side ? "at: at - floor(at)" : "at: 1 - (at - floor(at))", at);
    return (Tap){formula_with(scope, "cell, last: cell >= 0 && cell <= last ? cell : 0", TENSORS(cell, last),
                              OPTIONS(.dtypes = {BK_I64})),
                 FORMULA(scope, "cell, last, share: cell < 0 || cell > last ? 0 : share", cell, last, share)};
}

static void run_grid_sample(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0), *grid = task_input(task, 1), *total = NULL;
    const int dims = x->rank - 2, last = x->rank - 1;
    if (!require_rank(task, x, 3, MAX_RANK) ||
        !REQUIRE(scope, dtype_is_float(x->dtype) && dtype_is_float(grid->dtype), BK_ERROR_TYPE,
                 "it needs floating types") ||
        !REQUIRE(scope, grid->rank == x->rank && grid->shape[0] == x->shape[0] && grid->shape[last] == dims,
                 BK_ERROR_SHAPE, "grid %s does not fit input %s", SHAPE_TEXT(grid), SHAPE_TEXT(x)))
        return;
    const bool nearest = int_option(task, "mode") == NEAREST;
    grid = cast(scope, grid, dtype_lane(grid->dtype));
    Tap taps[MAX_RANK][2];
    for (int axis = 0; axis < dims; axis++) {
        Tensor *coordinates =
            CALL(task, "select", ATTRS(int_attr("dim", last), int_attr("index", dims - 1 - axis)), grid);
        Tensor *at = positions_of(task, coordinates, x->shape[axis + 2]);
        for (int side = 0; side < 2 - nearest; side++)
            taps[axis][side] = tap_at(task, at, x->shape[axis + 2], nearest, side);
    }
    Tensor *inputs[MAX_RANK] = {move_axis(scope, x, 1, last),
                                FORMULA(scope, "i: i", positions_along(scope, task->device, last, 0, x->shape[0]))};
    for (int corner = 0; corner < (nearest ? 1 : 1 << dims); corner++) {
        Tensor *weight = number(scope, 1);
        for (int axis = 0; axis < dims; axis++) {
            inputs[2 + axis] = taps[axis][corner >> axis & 1].index;
            weight = FORMULA(scope, "a, b: a * b", weight, taps[axis][corner >> axis & 1].weight);
        }
        // Element 0 stands in for those outside, and may not be finite.
        total = FORMULA(scope, "total, x, weight: total + weight * (weight == 0 && !(abs(x) < inf) ? 0 : x)",
                        or_number(scope, total, 0), call_named(scope, "index", (Tensors){inputs, 2 + dims}, NO_ATTRS),
                        unsqueeze(scope, weight, last));
    }
    task->out[0] = task_cast(task, move_axis(scope, total, last, 1), x->dtype);
}

const Operator sampling_operators[] = {
    {"GridSample", run_grid_sample, "x=, grid",
     "mode:linear|bilinear|nearest padding_mode:zeros|border|reflection align_corners:flag"},
    {0},
};
