// How the factors of gemm.cuh get into shared memory. Each kind of tile has these functions:
//
//   aim(first, count)             picks its rows: from `first` on, of `count` in all
//   fetch(tile, args, column)     starts reading them
//   settle(tile)                  stores what fetch() has left in registers
//   at(tile, first, row, column)  where an element is, in a tile that was aimed at `first`
constexpr bool SUMS_PIXELS = DIRECTION == WEIGHT_GRAD;
constexpr offset PATCH_WIDTH = TAPS * CHANNELS;
enum { CHUNK = 16 / sizeof(T), DEPTH = 2 * CHUNK }; // elements in 16 bytes, and along K in one instruction

// An element is at the sum of its row's and its column's offsets. It exists if the row has all of the column's bits.
struct Line {
    offset at;
    u32 bits;
};
constexpr u32 IN_RANGE = 1, NEVER = 2;

// The windows of an image along all but its last SKIPPED axes. With pooling, the POOL pixels of each pooling window
// are successive rows.
template <int SKIPPED> struct Windows {
    static constexpr offset WIDTH = SKIPPED ? PATCH_WIDTH / size(SPATIAL - 1) : PATCH_WIDTH;
    enum { LANES = PATCH_LANES, ARG = PATCH_ARG, REREAD = TAPS > 1 };
    static INLINE Line row(offset pixel, offset pixels) {
        // A row beyond the end is never stored. If it repeats the last, most gathers need no test, and compile sooner.
        constexpr bool REPEATS_LAST = LANES == 1 && !SUMS_PIXELS;
        Line line = {0, REPEATS_LAST || pixel < pixels ? IN_RANGE : 0};
        if (REPEATS_LAST)
            pixel = min(pixel, pixels - 1);
        int bit = 2;
        offset member = peel(pixel, offset(POOL));
        EACH(i, SPATIAL - SKIPPED) {
            const int axis = SPATIAL - 1 - SKIPPED - i;
            const offset at = peel(pixel, pooled_extent(axis)) * pool_size(axis) + peel(member, pool_size(axis));
            const offset first = at * stride(axis) - padding(axis);
            line.at += first * step(axis);
            if (is_padded(axis))
                EACH(tap, size(axis))
                line.bits |= u32(wide(first + tap * dilation(axis)) < wide(wide_extent(axis))) << bit++;
        }
        line.at += pixel * BATCH_STEP;
        return line;
    }
    static INLINE Line column(offset k) {
        Line line = {0, k < WIDTH ? IN_RANGE : NEVER};
        line.at = peel(k, CHANNELS) * CHANNEL_STEP;
        int bit = 2;
        EACH(i, SPATIAL - SKIPPED) {
            const int axis = SPATIAL - 1 - SKIPPED - i, tap = peel(k, size(axis));
            line.at += tap * dilation(axis) * step(axis);
            if (is_padded(axis))
                line.bits |= 1 << (bit + tap), bit += size(axis);
        }
        return line;
    }
    // How many of the LANES columns from `k` on are read. The others are zeros.
    static INLINE int read_lanes(offset k) {
        if constexpr (offset(READ_CHANNELS) == CHANNELS)
            return LANES;
        else
            return min(int(LANES), int(READ_CHANNELS) - int(k % CHANNELS));
    }
};
typedef Windows<0> Patches;

struct Dense {
    enum { LANES = DENSE_LANES, ARG = DENSE_ARG, REREAD = false };
    static INLINE Line row(offset i, offset rows) {
        const u32 bits = i < rows ? IN_RANGE : 0;
        if (DIRECTION != DATA_GRAD)
            return {i * DENSE_STEP, bits};
        const offset channel = peel(i, CHANNELS);
        return {channel * DENSE_STEP + i * DENSE_WIDTH, bits};
    }
    static INLINE Line column(offset i) { return {i, i < DENSE_WIDTH ? IN_RANGE : NEVER}; }
    static INLINE int read_lanes(offset) { return LANES; }
};

template <int ROWS, int PITCH> struct Matrix {
    enum { ELEMENTS = ROWS * PITCH };
    static INLINE const T *at(const T *tile, offset, int row, int column) { return tile + row * PITCH + column; }
};

// ROWS by COLUMNS of a source, copied as they are.
template <class Source, int ROWS, int COLUMNS, int PITCH> struct Tile : Matrix<ROWS, PITCH> {
    enum { LANES = Source::LANES, CHUNKS = COLUMNS / CHUNK };
    // Neighbouring threads share a row's chunks, unless they gather single elements: then each keeps to a row, and
    // its columns are known at compile time.
    static constexpr int ACROSS = LANES == 1 && ROWS >= THREADS ? 1 : CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;
    static constexpr int DOWN = THREADS / ACROSS, OWN_ROWS = (ROWS + DOWN - 1) / DOWN;
    Line rows[OWN_ROWS];

    INLINE void aim(offset first, offset count) {
        EACH(r, OWN_ROWS) rows[r] = Source::row(first + offset(threadIdx.x / ACROSS) + r * DOWN, count);
    }

    INLINE void fetch(T *tile, const i64 *args, offset first_column) const {
        const T *source = address<T>(args[Source::ARG]);
        EACH(c, (CHUNKS + ACROSS - 1) / ACROSS) {
            const int chunk = c * ACROSS + threadIdx.x % ACROSS;
            Line columns[CHUNK / LANES];
            EACH(i, CHUNK / LANES) columns[i] = Source::column(first_column + chunk * CHUNK + i * LANES);
            EACH(r, OWN_ROWS) {
                const int row = threadIdx.x / ACROSS + r * DOWN;
                if ((CHUNKS % ACROSS && chunk >= CHUNKS) || (ROWS % DOWN && row >= ROWS))
                    continue;
                T *to = tile + row * PITCH + chunk * CHUNK;
                const T *line = source + rows[r].at;
                Vec<T, CHUNK> gathered;
                EACH(i, CHUNK / LANES) {
                    const bool present = !(columns[i].bits & ~rows[r].bits);
                    if constexpr (LANES == 1)
                        gathered.put(i, present ? line[columns[i].at] : T{});
                    else
                        copy_async<LANES * sizeof(T), Source::REREAD>(
                            to + i * LANES, line + columns[i].at, present,
                            Source::read_lanes(first_column + chunk * CHUNK + i * LANES) * int(sizeof(T)));
                }
                if (LANES == 1)
                    gathered.store(to);
            }
        }
    }

    INLINE void settle(T *) const {}
};

// The dy of a weight gradient, as its prologue computes it. A thread keeps one vector of channels.
template <class Map> struct Computed : Matrix<BLOCK_K, A_PITCH> {
    enum { LANES = Map::LANES, ACROSS = BLOCK_M / LANES, DOWN = THREADS / ACROSS, OWN_ROWS = (BLOCK_K + DOWN - 1) / DOWN };
    const int column = threadIdx.x % ACROSS, row = threadIdx.x / ACROSS;
    const bool is_active = row < DOWN && blockIdx.z * BLOCK_M + column * LANES < DENSE_WIDTH;
    Map map;
    typename Map::Loaded in[OWN_ROWS];
    offset first, height;

    INLINE void start(const i64 *words) {
        map.args = map.words = words;
        map.locate(blockIdx.z * ACROSS + column);
        if (is_active)
            map.start();
    }
    INLINE void aim(offset from, offset count) { first = from, height = is_active ? min(offset(BLOCK_K), count - from) : 0; }
    INLINE void fetch(T *, const i64 *, offset) {
        EACH(r, OWN_ROWS) if (row + r * DOWN < height) map.load(in[r], first + row + r * DOWN);
    }
    INLINE void settle(T *tile) {
        EACH(r, OWN_ROWS) if (is_active && (BLOCK_K % DOWN == 0 || row + r * DOWN < BLOCK_K)) {
            const Vec<T, LANES> values = row + r * DOWN < height ? map.apply(in[r]) : Vec<T, LANES>{};
            values.store(tile + (row + r * DOWN) * A_PITCH + column * LANES);
        }
    }
};

// ---- Strips ----

// Patches that are neighbours along the last axis share most of their elements. So an image that has to be gathered
// singly is gathered by strips: a strip is all that the window covers at one place on that axis, padded to STRIP
// elements. A patch is then one strip for each tap along the axis, and its columns are numbered in that order.
enum { LAST = SPATIAL - 1, STRIP_ELEMENTS = Windows<1>::WIDTH, STRIPS_WIDTH = STRIP * size(LAST) };

// The column of an ordinary patch that column `k` of the strips holds, or -1.
INLINE int column_in_patch(int k) {
    if constexpr (STRIP == 0) {
        return k < PATCH_WIDTH ? k : -1;
    } else {
        const int element = k % STRIP, tap = k / STRIP;
        const int column = (element / CHANNELS * size(LAST) + tap) * CHANNELS + element % CHANNELS;
        return element < STRIP_ELEMENTS && tap < size(LAST) ? column : -1;
    }
}

// Each chunk of a strip, at each remainder of its place modulo the stride, has a plane of PITCH chunks. So a tap finds
// the chunks for successive pixels side by side. Each line of pixels has EXTRA places more, and one chunk of zeros
// follows the planes.
template <int ROWS, int PITCH> struct Strips {
    static constexpr int PHASES = stride(LAST), REACH = (size(LAST) - 1) * dilation(LAST), LOW = REACH < 0 ? REACH : 0;
    static constexpr int LINE = narrow_extent(LAST), EXTRA = (REACH - 2 * LOW) / PHASES;
    static constexpr int ITEMS = PHASES * (ROWS + EXTRA * ((ROWS + LINE - 2) / LINE + 1));
    enum { ROUNDS = (ITEMS + THREADS - 1) / THREADS, ZEROS = STRIP * PHASES * PITCH, ELEMENTS = ZEROS + CHUNK };
    Line strips[ROUNDS];
    T values[ROUNDS][STRIP_ELEMENTS];

    INLINE void aim(offset first, offset count) {
        const int start = peel(first, offset(LINE));
        EACH(r, ROUNDS) {
            int rest = threadIdx.x + r * THREADS;
            const bool exists = rest < ITEMS;
            const int phase = peel(rest, PHASES), place = peel(rest += start, LINE + EXTRA);
            const offset at = offset(place) * PHASES + phase + LOW - padding(LAST);
            strips[r] = Windows<1>::row(first + rest, count / LINE);
            strips[r].at += at * step(LAST);
            strips[r].bits = exists && wide(at) < wide(wide_extent(LAST)) ? strips[r].bits : 0;
        }
    }
    INLINE void fetch(T *, const i64 *args, offset) {
        EACH(r, ROUNDS) EACH(i, STRIP_ELEMENTS) {
            const Line column = Windows<1>::column(i);
            const T *strip = address<T>(args[PATCH_ARG]) + strips[r].at;
            values[r][i] = column.bits & ~strips[r].bits ? T{} : strip[column.at];
        }
    }
    INLINE void settle(T *tile) const {
        EACH(r, ROUNDS) if (const u32 item = threadIdx.x + r * THREADS; item < ITEMS) EACH(c, STRIP / CHUNK) {
            Vec<T, CHUNK> chunk;
            EACH(i, CHUNK) chunk.put(i, c * CHUNK + i < STRIP_ELEMENTS ? values[r][c * CHUNK + i] : T{});
            chunk.store(tile + ((c * PHASES + item % PHASES) * PITCH + item / PHASES) * CHUNK);
        }
        if (!SUMS_PIXELS && STRIPS_WIDTH < BLOCK_K && threadIdx.x == 0)
            Vec<T, CHUNK>{}.store(tile + ZEROS);
    }
    static INLINE const T *at(const T *tile, offset first, u32 row, u32 column) {
        if (SUMS_PIXELS) // the sums of further columns are dropped
            column = min(column, STRIPS_WIDTH - CHUNK + column % CHUNK);
        const u32 shift = int(column / STRIP) * int(dilation(LAST)) - LOW, element = column % STRIP;
        const u32 place = row + EXTRA * ((u32(peel(first, offset(LINE))) + row) / LINE);
        const u32 plane = ((element / CHUNK * PHASES + shift % PHASES) * PITCH + shift / PHASES) * CHUNK + element % CHUNK;
        return tile + (column < STRIPS_WIDTH ? plane + place * CHUNK : ZEROS);
    }
};

// The block's weights, with their columns in the order of the strips.
INLINE void gather_weights_by_strips(T *tile, const i64 *args, offset first_output) {
    enum { CHUNKS = BLOCK_K / CHUNK, ALL = BLOCK_N * CHUNKS, BATCH = ALL > 2 * THREADS ? 4 : 2 };
#pragma unroll 1
    for (int first = threadIdx.x; first < ALL; first += BATCH * THREADS) {
        T values[BATCH][CHUNK];
        EACH(b, BATCH) EACH(i, CHUNK) {
            const u32 item = first + b * THREADS;
            const offset output = first_output + item / CHUNKS, k = column_in_patch(item % CHUNKS * CHUNK + i);
            const offset at = DIRECTION == FORWARD ? output * DENSE_STEP + k : Dense::row(k, PATCH_WIDTH).at + output;
            values[b][i] = k >= 0 && output < OUTPUTS ? address<T>(args[DENSE_ARG])[at] : T{};
        }
        EACH(b, BATCH) if (const u32 item = first + b * THREADS; item < ALL) {
            Vec<T, CHUNK> chunk;
            EACH(i, CHUNK) chunk.put(i, values[b][i]);
            chunk.store(tile + item / CHUNKS * B_PITCH + item % CHUNKS * CHUNK);
        }
    }
}
