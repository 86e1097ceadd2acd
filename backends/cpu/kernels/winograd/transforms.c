// Puts a tile's transform together from passes over planes and lines, through the first-level cache.
// The depth comes first on the way to the points and last on the way back, where it has the fewest lines.
#include "backends/cpu/kernels/winograd/transforms.h"

enum { PLANE_VECTORS = 8, PLANE_CHANNELS = PLANE_VECTORS * LANES };
enum { VOLUME_VECTORS = CACHE_LINE / VEC_BYTES, VOLUME_CHANNELS = VOLUME_VECTORS * LANES };

Transform transform_of(Matrix matrix, const int *points, const int *values) {
    Transform transform = {matrix};
    for (int i = 0; i < AXES; i++) {
        transform.points[i] = points[i];
        transform.values[i] = values[i];
        transform.lines[i] = line_transform(matrix, points[i], values[i]);
    }
    if (points[HEIGHT] == points[WIDTH] && values[HEIGHT] == values[WIDTH])
        transform.plane = plane_transform(matrix, points[WIDTH], values[WIDTH]);
    return transform;
}

static int bits_set(unsigned mask) { return mask ? 32 - __builtin_clz(mask) - __builtin_ctz(mask) : 0; } // in one run

// One plane of at most PLANE_CHANNELS. The width is the axis next to the points.
static void transform_by_lines(const Transform *transform, const Tiles *tiles, const real *from, real *to) {
    vec scratch[MAX_POINTS * MAX_POINTS * PLANE_VECTORS];
    const int64_t pixel = round_up(tiles->channels, LANES), row = transform->values[WIDTH] * pixel;
    const int64_t *in = tiles->from.strides, *out = tiles->to.strides;
    const unsigned columns = tiles->inside[WIDTH], rows = tiles->inside[HEIGHT];
    const unsigned all_rows = bit_range(0, transform->points[HEIGHT]),
                   all_columns = bit_range(0, transform->points[WIDTH]);
    const int heights = transform->points[HEIGHT], first = columns ? __builtin_ctz(columns) : 0;
    real *middle = (real *)scratch;
    if (leaves_points(transform->matrix)) {
        transform->lines[WIDTH](&(Lines){from,
                                         middle,
                                         in[WIDTH],
                                         pixel,
                                         {1},
                                         {heights, in[HEIGHT], row},
                                         pixel,
                                         all_columns,
                                         bit_range(0, transform->values[WIDTH])});
        transform->lines[HEIGHT](&(Lines){middle,
                                          to,
                                          row,
                                          out[HEIGHT],
                                          {1},
                                          {bits_set(columns), pixel, out[WIDTH]},
                                          tiles->channels,
                                          all_rows,
                                          rows,
                                          tiles->finish});
    } else if (heights == 1) {
        transform->lines[WIDTH](
            &(Lines){from, to, in[WIDTH], out[WIDTH], {1}, {1}, tiles->channels, rows ? columns : 0, all_columns});
    } else {
        transform->lines[HEIGHT](&(Lines){from + first * in[WIDTH],
                                          middle + first * pixel,
                                          in[HEIGHT],
                                          row,
                                          {1},
                                          {bits_set(columns), in[WIDTH], pixel},
                                          tiles->channels,
                                          rows,
                                          all_rows});
        transform->lines[WIDTH](
            &(Lines){middle, to, pixel, out[WIDTH], {1}, {heights, row, out[HEIGHT]}, pixel, columns, all_columns});
    }
}

// Calls `each` on every tile, at most `most` channels at a time.
ALWAYS_INLINE void in_pieces(const Transform *transform, const Tiles *tiles, int64_t most,
                             void (*each)(const Transform *, const Tiles *, const real *, real *)) {
    Tiles piece = *tiles;
    const int64_t first = tiles->finish ? tiles->finish->channel : 0;
    for (int64_t tile = 0; tile < tiles->count; tile++)
        for (int64_t channel = 0; channel < tiles->channels; channel += most) {
            piece.channels = MIN(most, tiles->channels - channel);
            if (tiles->finish)
                tiles->finish->channel = first + channel;
            each(transform, &piece, tiles->from.data + tile * tiles->from.next + channel,
                 tiles->to.data + tile * tiles->to.next + channel);
        }
    if (tiles->finish)
        tiles->finish->channel = first;
}

static void transform_planes(const Transform *transform, const Tiles *tiles) {
    if (transform->plane)
        transform->plane(tiles);
    else
        in_pieces(transform, tiles, PLANE_CHANNELS, transform_by_lines);
}

// One tile of at most VOLUME_CHANNELS.
static void transform_volume(const Transform *transform, const Tiles *tiles, const real *from, real *to) {
    vec scratch[(MAX_TILE_POINTS + MAX_POINTS) * VOLUME_VECTORS];
    const int64_t pixel = VOLUME_CHANNELS, row = transform->values[WIDTH] * pixel;
    const int64_t plane = (transform->values[HEIGHT] * transform->values[WIDTH] | 1) * pixel;
    const int64_t *in = tiles->from.strides, *out = tiles->to.strides;
    const unsigned *inside = tiles->inside, all = bit_range(0, transform->points[DEPTH]);
    const int rows = bits_set(inside[HEIGHT]), columns = bits_set(inside[WIDTH]);
    const Place middle = {(real *)scratch, {0, row, pixel}, plane};
    Tiles planes = {middle, middle, transform->points[DEPTH], tiles->channels, {1, inside[HEIGHT], inside[WIDTH]}};
    if (leaves_points(transform->matrix)) {
        planes.from = (Place){(real *)from, {0, in[HEIGHT], in[WIDTH]}, in[DEPTH]};
        transform_planes(transform, &planes);
        transform->lines[DEPTH](&(Lines){middle.data,
                                         to,
                                         plane,
                                         out[DEPTH],
                                         {rows, row, out[HEIGHT]},
                                         {columns, pixel, out[WIDTH]},
                                         tiles->channels,
                                         all,
                                         inside[DEPTH],
                                         tiles->finish});
        return;
    }
    if (rows && columns) {
        const int top = __builtin_ctz(inside[HEIGHT]), left = __builtin_ctz(inside[WIDTH]);
        transform->lines[DEPTH](&(Lines){from + top * in[HEIGHT] + left * in[WIDTH],
                                         middle.data + top * row + left * pixel,
                                         in[DEPTH],
                                         plane,
                                         {rows, in[HEIGHT], row},
                                         {columns, in[WIDTH], pixel},
                                         tiles->channels,
                                         inside[DEPTH],
                                         all});
    }
    planes.to = (Place){to, {0, out[HEIGHT], out[WIDTH]}, out[DEPTH]};
    transform_planes(transform, &planes);
}

void transform_tiles(const Transform *transform, const Tiles *tiles) {
    if (leaves_points(transform->matrix) && !(tiles->inside[DEPTH] && tiles->inside[HEIGHT] && tiles->inside[WIDTH]))
        return;
    if (transform->points[DEPTH] > 1 || !tiles->inside[DEPTH])
        in_pieces(transform, tiles, VOLUME_CHANNELS, transform_volume);
    else
        transform_planes(transform, tiles);
}
