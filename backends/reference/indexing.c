// Jobs that pick elements along one axis: resampling, gather, scatter and top-k.
#include <math.h>

#include "backends/common/scalar.h"
#include "backends/common/scatter.h"
#include "backends/reference/reference.h"

static void copy_element(DType dtype, void *to, int64_t to_offset, const void *from, int64_t from_offset) {
    const int size = dtype_size(dtype);
    memcpy((char *)to + to_offset * size, (const char *)from + from_offset * size, (size_t)size);
}

void reference_resample(const Job *job, const Taps *taps, const Arg *args) {
    const View *x = &job->views[0], *y = &job->views[1];
    FOR_INDEX(at, y->shape, 3) {
        const int64_t line = at[0] * x->strides[0] + at[2] * x->strides[2], target = offset_of(at, y->strides, 3);
        const int64_t begin = taps->starts[at[1]], end = taps->starts[at[1] + 1];
        if (end == begin + 1 && taps->weights[begin] == 1) { // exact for integers that a double cannot hold
            copy_element(y->dtype, args[1].pointer, target, args[0].pointer,
                         line + taps->sources[begin] * x->strides[1]);
            continue;
        }
        double sum = 0;
        for (int64_t t = begin; t < end; t++)
            sum += taps->weights[t] * load_float(args[0].pointer, x->dtype, line + taps->sources[t] * x->strides[1]);
        store_float(args[1].pointer, y->dtype, target, sum);
    }
}

// The offset in `indexed` of position `at`, with its coordinate on the job's axis read from the index.
static bk_error *look_up(const Job *job, const Arg *args, const View *indexed, const int64_t *at, int64_t *offset) {
    const View *index = &job->views[1];
    const int64_t position = load_int(args[1].pointer, BK_I64, offset_of(at, index->strides, index->rank));
    if (position < 0 || position >= indexed->shape[job->axis])
        return index_fault(position, indexed->shape[job->axis]);
    *offset = offset_of(at, indexed->strides, index->rank) + (position - at[job->axis]) * indexed->strides[job->axis];
    return NULL;
}

bk_error *reference_gather(const Job *job, const Arg *args) {
    const View *x = &job->views[0], *y = &job->views[2];
    FOR_INDEX(at, y->shape, y->rank) {
        int64_t from = 0;
        TRY(look_up(job, args, x, at, &from));
        copy_element(y->dtype, args[2].pointer, offset_of(at, y->strides, y->rank), args[0].pointer, from);
    }
    return NULL;
}

bk_error *reference_scatter(const Job *job, const Arg *args) {
    const View *source = &job->views[0], *y = &job->views[2];
    const DType dtype = y->dtype;
    char *values = args[0].pointer, *target = args[2].pointer;
    int64_t to = 0;
    FOR_INDEX(at, source->shape, y->rank) { TRY(look_up(job, args, y, at, &to)); } // a fault comes before any write
    FOR_INDEX(at, source->shape, y->rank) {
        const int64_t from = offset_of(at, source->strides, y->rank);
        TRY(look_up(job, args, y, at, &to));
        if (job->accumulate)
            combine_element(job->accumulate, dtype, target + to * dtype_size(dtype), values + from * dtype_size(dtype));
        else
            copy_element(dtype, target, to, values, from);
    }
    return NULL;
}

static bool is_greater(const void *array, DType dtype, int64_t i, int64_t j) {
    if (!dtype_is_float(dtype))
        return load_int(array, dtype, i) > load_int(array, dtype, j);
    const double a = load_float(array, dtype, i), b = load_float(array, dtype, j);
    return a > b || (isnan(a) && !isnan(b));
}

// An insertion sort that drops whatever falls past place k.
bk_error *reference_top_k(const Job *job, const Arg *args) {
    const DType dtype = job->views[0].dtype;
    const int64_t length = job->views[0].shape[1], k = job->views[1].shape[1];
    for (int64_t row = 0; row < job->views[0].shape[0]; row++) {
        const char *x = (const char *)args[0].pointer + row * length * dtype_size(dtype);
        int64_t *order = (int64_t *)args[2].pointer + row * k;
        for (int64_t i = 0; i < length; i++) {
            int64_t place = MIN(i, k);
            for (; place > 0; place--) {
                const int64_t ahead = order[place - 1];
                if (!(job->largest ? is_greater(x, dtype, i, ahead) : is_greater(x, dtype, ahead, i)))
                    break;
                if (place < k)
                    order[place] = ahead;
            }
            if (place < k)
                order[place] = i;
        }
        for (int64_t place = 0; place < k; place++)
            copy_element(dtype, args[1].pointer, row * k + place, x, order[place]);
    }
    return NULL;
}
