// Transforms of square planes in one pass, for the commonest sizes. The values between the two axes stay in
// registers, or at least at fixed places on the stack.
#include "backends/cpu/kernels/winograd/line.h"

typedef vec Plane[MAX_POINTS][MAX_POINTS];

typedef struct {
    Matrix matrix;
    int points, terms;
    int64_t from_step, to_step;
    unsigned rows, columns;
    int lanes;
    Finish *finish;
    int64_t channel;
} Pass;

ALWAYS_INLINE void transform_column(Pass pass, const real *from, int column, Plane plane) {
    const int ins = values_in(pass.matrix, pass.points, pass.terms);
    vec in[MAX_POINTS], out[MAX_POINTS];
    if (leaves_points(pass.matrix))
        load_line(ins, in, from, pass.from_step, bit_range(0, ins), LANES);
    else
        load_line(ins, in, from, pass.from_step, pass.columns >> column & 1 ? pass.rows : 0, pass.lanes);
    transform_line(pass.matrix, pass.points, pass.terms, in, out);
    EACH(row, values_out(pass.matrix, pass.points, pass.terms)) plane[row][column] = out[row];
}

ALWAYS_INLINE void transform_row(Pass pass, vec *row, real *to, vec *poison) {
    const int outs = values_out(pass.matrix, pass.points, pass.terms);
    vec out[MAX_POINTS];
    transform_line(pass.matrix, pass.points, pass.terms, row, out);
    if (leaves_points(pass.matrix) && pass.finish)
        *poison += finish_line(outs, out, to, pass.to_step, pass.columns, pass.lanes, pass.finish, pass.channel);
    else
        store_line(outs, out, to, pass.to_step, bit_range(0, outs), LANES);
}

ALWAYS_INLINE void transform(Matrix matrix, int points, int terms, const Tiles *tiles) {
    const int ins = values_in(matrix, points, terms), outs = values_out(matrix, points, terms);
    const bool fits = !leaves_points(matrix) && ins * outs <= VEC_REGISTERS + 4; // worth unrolling
    const int64_t from_column = tiles->from.strides[WIDTH], to_row = tiles->to.strides[HEIGHT];
    Pass pass = {matrix,
                 points,
                 terms,
                 tiles->from.strides[HEIGHT],
                 tiles->to.strides[WIDTH],
                 tiles->inside[HEIGHT],
                 tiles->inside[WIDTH],
                 .finish = tiles->finish};
    vec poison = {0};
    for (int64_t tile = 0; tile < tiles->count; tile++)
        for (pass.channel = 0; pass.channel < tiles->channels; pass.channel += LANES) {
            const real *from = tiles->from.data + tile * tiles->from.next + pass.channel;
            real *to = tiles->to.data + tile * tiles->to.next + pass.channel;
            pass.lanes = (int)MIN(LANES, tiles->channels - pass.channel);
            Plane plane;
            if (fits) {
                EACH(column, ins) {
                    transform_column(pass, from, column, plane);
                    ADVANCE(from, from_column);
                }
                EACH(row, outs) {
                    transform_row(pass, plane[row], to, &poison);
                    ADVANCE(to, to_row);
                }
                continue;
            }
            for (int column = 0; column < ins; column++, from += from_column)
                transform_column(pass, from, column, plane);
            for (int row = 0; row < outs && (!leaves_points(matrix) || pass.rows >> row); row++, to += to_row)
                transform_row(pass, plane[row], to, &poison);
        }
    if (leaves_points(matrix) && pass.finish)
        pass.finish->poison += poison;
}

// clang-format off
#define POLYNOMIALS(SIZE, matrix) \
    SIZE(matrix, 4, 2) SIZE(matrix, 4, 3) SIZE(matrix, 6, 3) SIZE(matrix, 6, 4) SIZE(matrix, 7, 3) SIZE(matrix, 7, 5) \
    SIZE(matrix, 8, 3) SIZE(matrix, 8, 4) SIZE(matrix, 8, 5) SIZE(matrix, 8, 6)
#if REAL_BITS == 32
#define SIZES(SIZE) \
    SIZE(WINDOW, 4, 0) SIZE(WINDOW, 6, 0) SIZE(WINDOW, 7, 0) SIZE(WINDOW, 8, 0) SIZE(SPREAD, 8, 0) \
    POLYNOMIALS(SIZE, EVALUATION) POLYNOMIALS(SIZE, COMBINATION)
#else
#define SIZES(SIZE) SIZE(WINDOW, 6, 0) SIZE(EVALUATION, 6, 3) SIZE(COMBINATION, 6, 4)
#endif

#define DEFINE(matrix, points, terms) \
    static void planes_##matrix##_##points##_##terms(const Tiles *tiles) { transform(matrix, points, terms, tiles); }
SIZES(DEFINE)

#define ENTRY(matrix, points, terms) [matrix][points][terms] = planes_##matrix##_##points##_##terms,
static const PlaneTransform transforms[SPREAD + 1][MAX_POINTS + 1][MAX_POINTS] = {SIZES(ENTRY)};
// clang-format on

PlaneTransform plane_transform(Matrix matrix, int points, int terms) {
    return transforms[matrix][points][has_terms(matrix) ? terms : 0];
}
