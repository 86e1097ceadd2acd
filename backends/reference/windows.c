// Convolution, matrix products and max pooling. Each element of the output is computed by itself.
#include <math.h>

#include "backends/reference/reference.h"

enum { OUTSIDE = -1 };

// Elements along one axis of a view.
typedef struct {
    const void *array;
    int64_t offset, stride;
} Line;

static double dot(DType dtype, Line a, Line b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++, a.offset += a.stride, b.offset += b.stride)
        sum += dtype == BK_F32 // read in place, which makes the tests several times quicker
                   ? (double)((const float *)a.array)[a.offset] * ((const float *)b.array)[b.offset]
                   : load_float(a.array, dtype, a.offset) * load_float(b.array, dtype, b.offset);
    return sum;
}

// Exact, since a double holds integers up to 2^53.
static double integer_dot(Line x, int32_t zero_point, Line w, int64_t count) {
    int64_t sum = 0;
    for (int64_t i = 0; i < count; i++, x.offset += x.stride, w.offset += w.stride)
        sum += (int64_t)(((const uint8_t *)x.array)[x.offset] - zero_point) * ((const int8_t *)w.array)[w.offset];
    return (double)sum;
}

// For the jobs that may be integer products.
static double forward_dot(const Job *job, Line x, Line w, int64_t count) {
    const DType dtype = job->views[0].dtype;
    return dtype == BK_U8 ? integer_dot(x, job->zero_point, w, count) : dot(dtype, x, w, count);
}

static int64_t element(const View *view, const int64_t *index) { return offset_of(index, view->strides, view->rank); }

static int64_t plane(const View *view, int64_t first, int64_t second) {
    return first * view->strides[0] + second * view->strides[1];
}

static int64_t spatial(const View *view, const int64_t *position) {
    return offset_of(position, view->strides + 2, view->rank - 2);
}

// The spatial offset in `x` that the window at `output` reads with `tap`. False in the padding.
static bool find_input(const Window *window, const View *x, const int64_t *output, const int64_t *tap,
                       int64_t *offset) {
    *offset = 0;
    for (int axis = 0; axis < x->rank - 2; axis++) {
        const int64_t position =
            output[axis] * window->stride[axis] + tap[axis] * window->dilation[axis] - window->pad_before[axis];
        if (position < 0 || position >= x->shape[2 + axis])
            return false;
        *offset += position * x->strides[2 + axis];
    }
    return true;
}

// The position in `y` of the window that reads `input` with `tap`. False if there is none.
static bool find_output(const Window *window, const View *y, const int64_t *input, const int64_t *tap,
                        int64_t *output) {
    for (int axis = 0; axis < y->rank - 2; axis++) {
        const int64_t start = input[axis] + window->pad_before[axis] - tap[axis] * window->dilation[axis];
        output[axis] = start / window->stride[axis];
        if (start < 0 || start % window->stride[axis] || output[axis] >= y->shape[2 + axis])
            return false;
    }
    return true;
}

bk_error *reference_conv(const Job *job, const Arg *args) {
    const View *x = &job->views[0], *w = &job->views[1], *y = &job->views[2];
    const int64_t inputs = w->shape[1], outputs = w->shape[0] / job->window.groups; // channels in a group
    FOR_INDEX(at, y->shape, y->rank) {
        const int64_t x_plane = plane(x, at[0], at[1] / outputs * inputs), w_plane = plane(w, at[1], 0);
        int64_t offset;
        double sum = 0;
        FOR_INDEX(tap, w->shape + 2, w->rank - 2) {
            if (find_input(&job->window, x, at + 2, tap, &offset))
                sum += forward_dot(job, (Line){args[0].pointer, x_plane + offset, x->strides[1]},
                                   (Line){args[1].pointer, w_plane + spatial(w, tap), w->strides[1]}, inputs);
        }
        store_float(args[2].pointer, y->dtype, element(y, at), sum);
    }
    return NULL;
}

bk_error *reference_conv_data_grad(const Job *job, const Arg *args) {
    const View *dy = &job->views[0], *w = &job->views[1], *dx = &job->views[2];
    const int64_t inputs = w->shape[1], outputs = w->shape[0] / job->window.groups;
    FOR_INDEX(at, dx->shape, dx->rank) {
        const int64_t first = at[1] / inputs * outputs;
        const int64_t dy_plane = plane(dy, at[0], first), w_plane = plane(w, first, at[1] % inputs);
        int64_t output[MAX_SPATIAL];
        double sum = 0;
        FOR_INDEX(tap, w->shape + 2, w->rank - 2) {
            if (find_output(&job->window, dy, at + 2, tap, output))
                sum += dot(dx->dtype, (Line){args[0].pointer, dy_plane + spatial(dy, output), dy->strides[1]},
                           (Line){args[1].pointer, w_plane + spatial(w, tap), w->strides[0]}, outputs);
        }
        store_float(args[2].pointer, dx->dtype, element(dx, at), sum);
    }
    return NULL;
}

bk_error *reference_conv_weight_grad(const Job *job, const Arg *args) {
    const View *dy = &job->views[0], *x = &job->views[1], *dw = &job->views[2];
    const int64_t inputs = dw->shape[1], outputs = dw->shape[0] / job->window.groups;
    FOR_INDEX(at, dw->shape, dw->rank) {
        const int64_t dy_plane = plane(dy, 0, at[0]), x_plane = plane(x, 0, at[0] / outputs * inputs + at[1]);
        int64_t offset;
        double sum = 0;
        FOR_INDEX(output, dy->shape + 2, dy->rank - 2) {
            if (find_input(&job->window, x, output, at + 2, &offset))
                sum += dot(dw->dtype, (Line){args[0].pointer, dy_plane + spatial(dy, output), dy->strides[0]},
                           (Line){args[1].pointer, x_plane + offset, x->strides[0]}, x->shape[0]);
        }
        store_float(args[2].pointer, dw->dtype, element(dw, at), sum);
    }
    return NULL;
}

bk_error *reference_matmul(const Job *job, const Arg *args) {
    const View *a = &job->views[0], *b = &job->views[1], *c = &job->views[2];
    FOR_INDEX(at, c->shape, 3) {
        const Line row = {args[0].pointer, plane(a, at[0], at[1]), a->strides[2]};
        const Line column = {args[1].pointer, at[0] * b->strides[0] + at[2] * b->strides[2], b->strides[1]};
        store_float(args[2].pointer, c->dtype, element(c, at), forward_dot(job, row, column, a->shape[2]));
    }
    return NULL;
}

bk_error *reference_max_pool(const Job *job, const Arg *args) {
    const View *x = &job->views[0], *y = &job->views[1], *taps = &job->views[2];
    FOR_INDEX(at, y->shape, y->rank) {
        double best = -INFINITY;
        int64_t best_tap = OUTSIDE, number = 0, offset;
        FOR_INDEX(tap, job->window.size, y->rank - 2) {
            if (find_input(&job->window, x, at + 2, tap, &offset)) {
                const double value = load_float(args[0].pointer, x->dtype, plane(x, at[0], at[1]) + offset);
                if (best_tap == OUTSIDE || value > best || isnan(value)) {
                    best = value;
                    best_tap = number;
                }
            }
            number++;
        }
        store_float(args[1].pointer, y->dtype, element(y, at), best);
        if (job->view_count == 3)
            store_int(args[2].pointer, taps->dtype, element(taps, at), MAX(best_tap, 0));
    }
    return NULL;
}

bk_error *reference_max_pool_grad(const Job *job, const Arg *args) {
    const View *dy = &job->views[0], *taps = &job->views[1], *dx = &job->views[2];
    FOR_INDEX(at, dx->shape, dx->rank) {
        int64_t output[MAX_RANK] = {at[0], at[1]}, number = 0;
        double sum = 0;
        FOR_INDEX(tap, job->window.size, dx->rank - 2) {
            if (find_output(&job->window, dy, at + 2, tap, output + 2) &&
                load_int(args[1].pointer, taps->dtype, element(taps, output)) == number)
                sum += load_float(args[0].pointer, dy->dtype, element(dy, output));
            number++;
        }
        store_float(args[2].pointer, dx->dtype, element(dx, at), sum);
    }
    return NULL;
}
