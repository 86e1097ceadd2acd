// Filters are transformed a few rows at a time: along the depth first, and back in the opposite order.
#include "backends/cpu/kernels/winograd/tiles.h"

// A run aims at the first size. One vector of one filter always fits in the second.
enum { RUN_VECTORS = 8192 / VEC_BYTES, SCRATCH_VECTORS = RUN_VECTORS + MAX_TILE_POINTS + MAX_POINTS * MAX_POINTS };

typedef struct {
    const Axis *axes;
    LineTransform transforms[AXES];
    Finish *finish; // null on the way to the points
} Route;

// `lines` is written for the way to the points, and is turned round for the way back.
static void pass(const Route *route, int axis, bool touches_filters, Lines lines) {
    lines.read = bit_range(0, route->axes[axis].taps);
    lines.written = bit_range(0, axis_points(&route->axes[axis]));
    if (route->finish)
        lines = (Lines){lines.to,
                        (real *)lines.from,
                        lines.to_step,
                        lines.from_step,
                        {lines.outer.count, lines.outer.to, lines.outer.from},
                        {lines.inner.count, lines.inner.to, lines.inner.from},
                        lines.channels,
                        lines.written,
                        lines.read,
                        touches_filters ? route->finish : NULL};
    route->transforms[axis](&lines);
}

static void transform_plane(const Route *route, Filters plane, bool is_filters, real *scratch, Points points) {
    const int taps = route->axes[WIDTH].taps;
    const int64_t row = round_up(plane.channels, LANES), tap = plane.rows * row;
    const Lines height = {plane.data,
                          scratch,
                          taps * plane.tap_stride,
                          taps * tap,
                          {taps, plane.tap_stride, tap},
                          {plane.rows, plane.row_stride, row},
                          plane.channels};
    const Lines width = {
        scratch,
        points.data,
        tap,
        points.point_stride,
        {axis_points(&route->axes[HEIGHT]), taps * tap, axis_points(&route->axes[WIDTH]) * points.point_stride},
        {plane.rows, row, points.row_stride},
        row};
    if (!route->finish)
        pass(route, HEIGHT, is_filters, height);
    pass(route, WIDTH, false, width);
    if (route->finish)
        pass(route, HEIGHT, is_filters, height);
}

static void transform_run(const Route *route, Filters filters, Points points) {
    const Axis *axes = route->axes;
    vec scratch[SCRATCH_VECTORS];
    if (axes[DEPTH].taps == 1) {
        transform_plane(route, filters, true, (real *)scratch, points);
        return;
    }
    const int64_t row = round_up(filters.channels, LANES), tap = filters.rows * row;
    const int64_t taps = (int64_t)axes[HEIGHT].taps * axes[WIDTH].taps, planes = axis_points(&axes[DEPTH]);
    const Lines depth = {filters.data,
                         (real *)scratch,
                         taps * filters.tap_stride,
                         taps * tap,
                         {taps, filters.tap_stride, tap},
                         {filters.rows, filters.row_stride, row},
                         filters.channels};
    if (!route->finish)
        pass(route, DEPTH, true, depth);
    for (int64_t d = 0; d < planes; d++) {
        const Filters plane = {(real *)scratch + d * taps * tap, filters.rows, row, row, tap};
        transform_plane(route, plane, false, (real *)scratch + planes * taps * tap, points);
        points.data += points.point_stride * axis_points(&axes[HEIGHT]) * axis_points(&axes[WIDTH]);
    }
    if (route->finish)
        pass(route, DEPTH, true, depth);
}

static void transform_filters(const Axis *axes, Filters filters, Points points, Finish *finish) {
    Route route = {.axes = axes, .finish = finish};
    for (int i = 0; i < AXES; i++)
        route.transforms[i] =
            (finish ? combination_transform : evaluation_transform)(axis_points(&axes[i]), axes[i].taps);
    const int planes = axes[DEPTH].taps > 1 ? axis_points(&axes[DEPTH]) : 0;
    const int room =
        MAX(1, RUN_VECTORS / ((planes * axes[HEIGHT].taps + axis_points(&axes[HEIGHT])) * axes[WIDTH].taps));
    const int64_t vectors = MIN(room, divide_up(filters.channels, LANES)), rows = room / vectors;
    for (int64_t row = 0; row < filters.rows; row += rows)
        for (int64_t channel = 0; channel < filters.channels; channel += vectors * LANES) {
            const Filters run = {filters.data + row * filters.row_stride + channel, MIN(rows, filters.rows - row),
                                 MIN(vectors * LANES, filters.channels - channel), filters.row_stride,
                                 filters.tap_stride};
            transform_run(
                &route, run,
                (Points){points.data + row * points.row_stride + channel, points.row_stride, points.point_stride});
        }
}

void filters_to_points(const Axis *axes, Filters filters, Points points) {
    transform_filters(axes, filters, points, NULL);
}

bool points_to_filters(const Axis *axes, Points points, Filters filters) {
    Finish finish = {0};
    transform_filters(axes, filters, points, &finish);
    return finish_is_finite(&finish);
}
