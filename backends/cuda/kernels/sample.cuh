// Sampling at points, and its gradients. A team of threads takes a point, and shares out its vectors of channels.
//
// Given: T, STEP, FILTER, PADDING, UNITS, AXES, LANES, TEAM, SCALED, GIVES_DSCALES, order(coordinate).
enum { POINTS, IMAGE_POINTS, GROUPS, RUN, VECTORS, ROW, IMAGES, IMAGE_ELEMENTS, SAMPLES, EXTENTS };
enum { FORWARD, DATA_GRAD, POINT_GRAD, CLEAR };
enum { LINEAR, NEAREST, CUBIC, BINS };
enum { ZEROS, BORDER, REFLECTION };
enum { PIXELS, EDGES, CENTRES };
enum { TAP_BITS = FILTER == CUBIC ? 2 : FILTER == NEAREST ? 0 : 1, AXIS_TAPS = 1 << TAP_BITS };
enum { TAPS = 1 << TAP_BITS * AXES, OUTSIDE = -1 };
typedef Lane<T> Real;
typedef Vec<T, LANES> Channels;

constexpr INLINE int coordinate_for(int axis) { return UNITS == PIXELS ? axis : AXES - 1 - axis; }

// Applies border or reflection padding, and multiplies the slope by its derivative. NaN goes to the first pixel.
INLINE Real moved_inside(Real position, int extent, Real &slope) {
    const Real last = extent - 1, low = UNITS == EDGES ? -0.5f : 0, span = last - 2 * low;
    if (PADDING == REFLECTION && span > 0) {
        const Real distance = fabs(position - low), phase = distance - trunc(distance / (2 * span)) * 2 * span;
        slope = (position < low) == (phase > span) ? slope : -slope;
        position = low + (phase > span ? 2 * span - phase : phase);
    }
    slope = position > 0 && position < last ? slope : 0;
    return position > 0 ? min(position, last) : 0;
}

// A tap's weight is a polynomial in the position within the cell, and is differentiated `times` times.
INLINE Real tap_weight(int tap, int times, Real t, Real slope) {
    const Real cubics[4][4] = {{0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}};
    Real a = 1 - tap, b = FILTER == NEAREST ? 0 : 2 * tap - 1, c = 0, d = 0, factor = 1;
    if (FILTER == CUBIC)
        a = cubics[tap][0], b = cubics[tap][1], c = cubics[tap][2], d = cubics[tap][3];
    EACH(i, times) a = b, b = 2 * c, c = 3 * d, d = 0, factor *= slope;
    return factor * (b == 0 && c == 0 && d == 0 ? a : FILTER == CUBIC ? a + t * (b + t * (c + t * d)) : a + t * b);
}

struct PointTaps {
    int along[AXES][AXIS_TAPS], extents[AXES];
    Real weights[AXES][AXIS_TAPS], derivatives[AXES][AXIS_TAPS];

    INLINE PointTaps(const Real *point, const i64 *sizes) {
        EACH(axis, AXES) {
            const int extent = extents[axis] = sizes[EXTENTS + axis], number = coordinate_for(axis);
            Real position = point[number], slope = 1, unused = 0;
            if (UNITS != PIXELS) {
                slope = Real(extent - (UNITS == CENTRES)) / 2;
                position = (position + 1) * slope - (UNITS == EDGES ? 0.5f : 0);
            }
            if (PADDING != ZEROS && FILTER != CUBIC)
                position = moved_inside(position, extent, slope);
            const Real cell = FILTER == NEAREST ? rint(position) : floor(position);
            const Real fraction = position == cell ? 0 : position - cell; // also of an infinity
            EACH(tap, AXIS_TAPS) {
                Real at = cell + (tap - (FILTER == CUBIC));
                if (PADDING != ZEROS && FILTER == CUBIC)
                    at = moved_inside(at, extent, unused);
                along[axis][tap] = at >= 0 && at < Real(extent) ? int(at) : OUTSIDE;
                weights[axis][tap] = tap_weight(tap, order(number), fraction, slope);
                derivatives[axis][tap] = tap_weight(tap, order(number) + 1, fraction, slope);
            }
        }
    }
    static constexpr INLINE int digit(int tap, int axis) { return tap >> TAP_BITS * axis & (AXIS_TAPS - 1); }
    INLINE int pixel(int tap) const {
        int result = 0;
        EACH(axis, AXES) {
            const int at = along[axis][digit(tap, axis)];
            result = (result | at) < 0 ? OUTSIDE : result * extents[axis] + at;
        }
        return result;
    }
    INLINE Real weight(int tap, int derived_axis = -1) const {
        Real result = 1;
        EACH(axis, AXES) {
            result *= axis == derived_axis ? derivatives[axis][digit(tap, axis)] : weights[axis][digit(tap, axis)];
        }
        return result;
    }
    template <class Visit> INLINE void each(Visit visit) const { EACH(tap, TAPS) visit(pixel(tap), weight(tap)); }
};

// As in backends/common/bins.h.
struct Lattice {
    Real first = 0, step = 0, weight = 0;
    int count = 0, extent;

    INLINE Lattice(Real start, Real size, int samples, int extent) : extent(extent) {
        const Real all = samples ? Real(samples) : ceil(size);
        if (!(all >= 1) || (start + size) * 0 != 0)
            return;
        step = fabs(size) / all;
        first = start + min(size, Real(0)) + step / 2;
        weight = 1 / all;
        const Real skipped = samples || all == 1 ? 0 : max(floor((-1 - first) / step), Real(0));
        first += skipped * step;
        count = samples ? samples : int(max(min(all - skipped, 2 * Real(extent) + 4), Real(0)));
    }
    template <class Visit> INLINE void each(Visit visit) const {
        for (int sample = 0; sample < count; sample++) {
            const Real at = first + sample * step, position = min(max(at, Real(0)), Real(extent - 1));
            if (at < -1 || at > extent)
                continue;
            const int cell = min(int(position), extent - 1);
            const Real fraction = position - cell;
            visit(cell, weight * (1 - fraction));
            if (fraction > 0 && cell + 1 < extent)
                visit(cell + 1, weight * fraction);
        }
    }
};

struct BinTaps {
    Lattice down, across;

    INLINE BinTaps(const Real *bin, const i64 *sizes)
        : down(bin[1], bin[3], sizes[SAMPLES], sizes[EXTENTS]), across(bin[2], bin[4], sizes[SAMPLES], sizes[EXTENTS + 1]) {}
    template <class Visit> INLINE void each(Visit visit) const {
        down.each([&](int i, Real row_weight) {
            across.each([&](int j, Real weight) { visit(i * across.extent + j, row_weight * weight); });
        });
    }
};

INLINE Real team_sum(Real value) {
    UNROLL for (int gap = TEAM / 2; gap; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
    return value;
}

template <class Taps> INLINE void run_point(const Words &words, offset point, int member, bool is_active) {
    const i64 *sizes = words.at + SIZES;
    const offset vectors = sizes[VECTORS], row = sizes[ROW];
    const Real *coordinates = address<Real>(words.at[1]) + point * (FILTER == BINS ? 5 : AXES);
    const Real scale = SCALED ? address<Real>(words.at[2])[point] : 1;
    const Taps taps(coordinates, sizes);
    offset image = point / offset(sizes[IMAGE_POINTS]);
    if (FILTER == BINS)
        image = checked(*coordinates == *coordinates ? i64(*coordinates) : -1, sizes[IMAGES], words.at[FAULT]);
    const offset group = point / offset(sizes[RUN]) % offset(sizes[GROUPS]);
    const offset origin = image * offset(sizes[IMAGE_ELEMENTS]) + group * vectors * LANES;
    Channels *values = address<Channels>(words.at[STEP == DATA_GRAD ? 0 : 3]) + point * vectors;
    const auto read = [&](int pixel, offset vector) {
        Channels x = {};
        if (pixel != OUTSIDE)
            x.load(address<T>(words.at[0]) + origin + pixel * row + vector * LANES);
        return x;
    };

    Real totals[AXES + 1] = {};
    for (offset vector = member; is_active && vector < vectors; vector += TEAM) {
        Channels given = {};
        if (STEP != FORWARD)
            given = values[vector];
        if constexpr (STEP == FORWARD) {
            Real sums[LANES] = {};
            taps.each([&](int pixel, Real weight) {
                const Channels x = read(pixel, vector);
                EACH(i, LANES) sums[i] += weight * scale * x.get(i);
            });
            given.set(sums);
            values[vector] = given;
        } else if constexpr (STEP == DATA_GRAD) {
            Real *dx = address<Real>(words.at[3]) + origin + vector * LANES;
            taps.each([&](int pixel, Real weight) {
                EACH(i, LANES) if (pixel != OUTSIDE) atomicAdd(dx + pixel * row + i, weight * scale * given.get(i));
            });
        } else if constexpr (same<Taps, PointTaps>) {
            EACH(tap, TAPS) {
                const Channels x = read(taps.pixel(tap), vector);
                Real product = 0;
                EACH(i, LANES) product += x.get(i) * given.get(i);
                EACH(axis, AXES + 1) totals[axis] += taps.weight(tap, axis) * product;
            }
        }
    }
    if constexpr (STEP == POINT_GRAD) {
        EACH(axis, AXES + 1) totals[axis] = team_sum(totals[axis]);
        if (!is_active || member)
            return;
        EACH(axis, AXES) address<Real>(words.at[4])[point * AXES + coordinate_for(axis)] = scale * totals[axis];
        if (GIVES_DSCALES)
            address<Real>(words.at[5])[point] = totals[AXES];
    }
}

KERNEL(1) {
    const i64 *sizes = words.at + SIZES;
    const i64 item = i64(blockIdx.x) * THREADS + threadIdx.x;
    await_turn();
    if constexpr (STEP == CLEAR) {
        if (item < sizes[IMAGES] * sizes[IMAGE_ELEMENTS])
            address<Real>(words.at[3])[item] = 0;
    } else { // threads past the end stay, since a team's sums need whole warps
        const bool is_active = item / TEAM < sizes[POINTS];
        run_point<Either<FILTER == BINS, BinTaps, PointTaps>::Type>(words, is_active ? item / TEAM : 0,
                                                                    threadIdx.x % TEAM, is_active);
    }
}
