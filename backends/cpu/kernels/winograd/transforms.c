// Puts a tile's transform together from passes along each axis, through the first-level cache.
// The depth comes first on the way to the points and last on the way back, where it has the fewest lines.
#include "backends/cpu/kernels/winograd/transforms.h"

// All passes over a piece of a tile's channels should stay in the first-level cache.
enum { FLAT_PIECE = VEC_BYTES == 64 ? PIECE_VECTORS / 2 : PIECE_VECTORS, DEEP_PIECE = FLAT_PIECE / 2 };

// Odd strides, which spread a line over the cache's sets, add less than half to the largest tiles.
enum { SCRATCH_VECTORS = 3 * MAX_TILE_POINTS / 2 * DEEP_PIECE / 2 };

Transform transform_of(Matrix matrix, const int *points, const int *values) {
    Transform transform = {matrix};
    for (int i = 0; i < AXES; i++) {
        transform.points[i] = points[i];
        transform.values[i] = values[i];
        transform.lines[i] = points[i] > 1 ? line_transform(matrix, points[i], values[i]) : NULL;
    }
    return transform;
}

static int bits_set(unsigned mask) { return mask ? 32 - __builtin_clz(mask) - __builtin_ctz(mask) : 0; } // in one run

// A pass, and where it starts if it reads or writes the scratch memory.
typedef struct {
    LineTransform run;
    Lines lines;
    int64_t from, to;
} Pass;

// The axes before `axis` are at the points, and those after it are not.
static Pass pass_along(const Transform *transform, const Tiles *tiles, int axis, const int64_t *in,
                       const int64_t *out) {
    Pass pass = {
        transform->lines[axis],
        {in[axis], out[axis], .inside = tiles->inside[axis], .has_infinity = transform->points[axis] % 2 == 0}};
    Loop *loop = &pass.lines.outer;
    for (int other = 0; other < AXES; other++) {
        if (other == axis)
            continue;
        const int first = other < axis ? 0 : __builtin_ctz(tiles->inside[other]);
        *loop = (Loop){other < axis ? transform->points[other] : bits_set(tiles->inside[other]), in[other], out[other]};
        loop = &pass.lines.inner;
        pass.from += first * in[other];
        pass.to += first * out[other];
    }
    return pass;
}

// The passes between the first and the last work in place.
static void transform_by_lines(const Transform *transform, const Tiles *tiles) {
    vec scratch[SCRATCH_VECTORS];
    const int *points = transform->points;
    const bool leaves = leaves_points(transform->matrix);
    const int fitting = SCRATCH_VECTORS / (points[DEPTH] * (points[HEIGHT] | 1) * (transform->values[WIDTH] | 1));
    const int64_t piece = (int64_t)LANES * MIN(fitting, points[DEPTH] > 1 ? DEEP_PIECE : FLAT_PIECE);
    const int64_t pixel = MIN(piece, round_up(tiles->channels, LANES));
    const int64_t row = (transform->values[WIDTH] | 1) * pixel, middle[AXES] = {(points[HEIGHT] | 1) * row, row, pixel};
    Pass passes[AXES];
    int count = 0, total = (points[DEPTH] > 1) + (points[HEIGHT] > 1) + (points[WIDTH] > 1);
    for (int i = 0; i < AXES; i++) {
        const int axis = leaves ? AXES - 1 - i : i;
        if (points[axis] == 1)
            continue;
        passes[count] = pass_along(transform, tiles, axis, count ? middle : tiles->from.strides,
                                   count + 1 < total ? middle : tiles->to.strides);
        count++;
    }
    passes[count - 1].lines.finish = tiles->finish;
    passes[0].lines.is_bf16 = tiles->from.is_bf16;
    passes[count - 1].lines.is_bf16 |= tiles->to.is_bf16;

    const int64_t first = tiles->finish ? tiles->finish->channel : 0;
    for (int64_t tile = 0; tile < tiles->count; tile++)
        for (int64_t channel = 0; channel < tiles->channels; channel += piece) {
            const int64_t channels = MIN(piece, tiles->channels - channel);
            passes[0].lines.peak = tiles->peaks ? tiles->peaks + tile : NULL;
            if (tiles->finish)
                tiles->finish->channel = first + channel;
            for (int i = 0; i < count; i++) {
                const Pass *pass = &passes[i];
                const void *from = i ? (void *)((real *)scratch + pass->from)
                                     : value_at(&tiles->from, tile * tiles->from.next + channel + pass->from);
                void *to = i + 1 < count ? (void *)((real *)scratch + pass->to)
                                         : value_at(&tiles->to, tile * tiles->to.next + channel + pass->to);
                pass->run(&pass->lines, from, to, i == (leaves ? count - 1 : 0) ? channels : round_up(channels, LANES));
            }
        }
    if (tiles->finish)
        tiles->finish->channel = first;
}

static void clear_points(const Transform *transform, const Tiles *tiles) {
    const int *points = transform->points;
    for (int64_t tile = 0; tile < tiles->count; tile++)
        for (int point = 0; point < points[DEPTH] * points[HEIGHT] * points[WIDTH]; point++)
            memset(value_at(&tiles->to, tile * tiles->to.next + point * tiles->to.strides[WIDTH]), 0,
                   (size_t)round_up(tiles->channels, LANES) * sizeof(real));
}

void transform_tiles(const Transform *transform, const Tiles *tiles) {
    if (!(tiles->inside[DEPTH] && tiles->inside[HEIGHT] && tiles->inside[WIDTH])) {
        if (!leaves_points(transform->matrix))
            clear_points(transform, tiles);
    } else if (transform->plane && tiles->channels % LANES == 0) {
        transform->plane(tiles);
    } else {
        transform_by_lines(transform, tiles);
    }
}
