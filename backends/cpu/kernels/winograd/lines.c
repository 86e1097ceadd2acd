// Transforms along one axis, of every size.
#include "backends/cpu/kernels/winograd/line.h"

// An odd count of points is served by the next even one, with infinity neither read nor written.
ALWAYS_INLINE void transform(Matrix matrix, int points, int terms, const Lines *lines) {
    const int ins = values_in(matrix, points, terms), outs = values_out(matrix, points, terms);
    const int64_t from_step = lines->from_step, to_step = lines->to_step, channels = lines->channels;
    const unsigned read = lines->read, written = lines->written;
    Finish *finish = leaves_points(matrix) ? lines->finish : NULL;
    vec poison = {0};
    for (int64_t outer = 0; outer < lines->outer.count; outer++)
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            const int lanes = (int)MIN(LANES, channels - channel);
            const real *from = lines->from + outer * lines->outer.from + channel;
            real *to = lines->to + outer * lines->outer.to + channel;
            for (int64_t left = lines->inner.count; left > 0;
                 left--, from += lines->inner.from, to += lines->inner.to) {
                vec in[MAX_POINTS], out[MAX_POINTS];
                load_line(ins, in, from, from_step, read, leaves_points(matrix) ? LANES : lanes);
                transform_line(matrix, points, terms, in, out);
                if (finish)
                    poison += finish_line(outs, out, to, to_step, written, lanes, finish, channel);
                else
                    store_line(outs, out, to, to_step, written, LANES);
            }
        }
    if (finish)
        finish->poison += poison;
}

// clang-format off
#define POLYNOMIALS(SIZE, matrix) \
    SIZE(matrix, 2, 1) \
    SIZE(matrix, 4, 2) SIZE(matrix, 4, 3) \
    SIZE(matrix, 6, 2) SIZE(matrix, 6, 3) SIZE(matrix, 6, 4) SIZE(matrix, 6, 5) \
    SIZE(matrix, 8, 2) SIZE(matrix, 8, 3) SIZE(matrix, 8, 4) SIZE(matrix, 8, 5) SIZE(matrix, 8, 6) SIZE(matrix, 8, 7)
#define WINDOWS(SIZE, matrix) SIZE(matrix, 2, 0) SIZE(matrix, 4, 0) SIZE(matrix, 6, 0) SIZE(matrix, 8, 0)
#define SIZES(SIZE) WINDOWS(SIZE, WINDOW) WINDOWS(SIZE, SPREAD) POLYNOMIALS(SIZE, EVALUATION) POLYNOMIALS(SIZE, COMBINATION)

#define DEFINE(matrix, points, terms) \
    static void lines_##matrix##_##points##_##terms(const Lines *lines) { transform(matrix, points, terms, lines); }
SIZES(DEFINE)

#define ENTRY(matrix, points, terms) [matrix][(points) / 2 - 1][terms] = lines_##matrix##_##points##_##terms,
static const LineTransform transforms[SPREAD + 1][MAX_POINTS / 2][MAX_POINTS] = {SIZES(ENTRY)};
// clang-format on

LineTransform line_transform(Matrix matrix, int points, int terms) {
    return transforms[matrix][(points - 1) / 2][has_terms(matrix) ? terms : 0];
}
