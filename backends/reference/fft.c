// The discrete Fourier transform, by its definition.
#include <math.h>

#include "backends/reference/reference.h"

bk_error *reference_fft(const Job *job, const Arg *args) {
    const View *x = &job->views[0];
    const int count = x->rank - 2;
    const int64_t *lengths = x->shape + 1;
    FOR_INDEX(to, x->shape, x->rank - 1) {
        double real = 0, imag = 0;
        FOR_INDEX(from, lengths, count) {
            double turns = 0;
            for (int axis = 0; axis < count; axis++)
                turns += (double)(to[axis + 1] * from[axis] % lengths[axis]) / (double)lengths[axis];
            const double angle = (job->inverse ? 2 : -2) * M_PI * turns, cosine = cos(angle), sine = sin(angle);
            const int64_t source = to[0] * x->strides[0] + offset_of(from, x->strides + 1, count);
            const double a = load_float(args[0].pointer, x->dtype, source);
            const double b = load_float(args[0].pointer, x->dtype, source + 1);
            real += a * cosine - b * sine;
            imag += a * sine + b * cosine;
        }
        const int64_t target = offset_of(to, x->strides, x->rank - 1);
        store_float(args[1].pointer, x->dtype, target, real);
        store_float(args[1].pointer, x->dtype, target + 1, imag);
    }
    return NULL;
}
