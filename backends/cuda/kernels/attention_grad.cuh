// Attention's gradient, as two kernels that each compute the probabilities again. So no two blocks add to the same
// memory, and results repeat exactly. See attention_parts.cuh.
#if !OWNS_KEYS
// The gradients of the queries and the bias, and the notes for the second kernel.
struct Gradient {
    const Walk &walk;
    Note notes[2];
    L dq[KEY_CHUNK / 8][4], dbias[SINGLE && WANTS_DBIAS ? 2 * LAST_GROUPS : 1][4];
    bool is_first;

    INLINE void fetch_own(const Item &item, int stage) const {
        walk.own<FEATURES>(Q, item, stage, 0).fetch<OWN>();
        walk.own<VALUE_FEATURES>(DOUT, item, stage, 1).fetch<OWN>();
    }
    INLINE void fetch(const Item &item, int first, int stage) const {
        walk.streamed<FEATURES>(K, item, first, stage, 0).fetch<BLOCK>();
        walk.streamed<VALUE_FEATURES>(V, item, first, stage, 1).fetch<BLOCK>();
    }

    INLINE L dot_with_output(const Item &item, int query) const {
        const T *out = walk.start<T>(OUT, item) + query * offset(walk.problem.strides[OUT][3]);
        const T *dout = walk.start<T>(DOUT, item) + query * offset(walk.problem.strides[DOUT][3]);
        L dot = 0;
#pragma unroll 4
        for (int at = 0; at < VALUE_FEATURES; at += 4 * LANES) {
            Vec<T, LANES> a = {}, b = {};
            if (at + lane() % 4 * LANES < VALUE_FEATURES)
                a.load(out + at + lane() % 4 * LANES), b.load(dout + at + lane() % 4 * LANES);
            EACH(i, LANES) dot += a.get(i) * b.get(i);
        }
        return sum_of_quad(dot);
    }

    INLINE void begin(const Item &item, bool first_item) {
        is_first = first_item;
        EACH(j, KEY_CHUNK / 8) EACH(e, 4) dq[j][e] = 0;
        EACH(half, 2) {
            const int query = min(walk.own_token(half), walk.own_count - 1);
            const L *statistics = address<L>(walk.args[STATISTICS]) + 2 * walk.query_number(item, query);
            notes[half] = {statistics[0], statistics[1], SINGLE ? 0 : dot_with_output(item, query)};
        }
    }

    // Each part has a gradient of the bias to itself.
    template <int TILES> INLINE void store_dbias(const L (&ds)[TILES][4], int first, bool adds) const {
        EACH(half, 2) {
            const int query = walk.own_token(half);
            L *row = address<L>(walk.args[DBIAS]) + (i64(walk.share) * walk.own_count + query) * walk.other_count;
            EACH(j, TILES) EACH(column, 2) {
                const int key = first + 8 * j + pair() + column;
                if (query < walk.own_count && key < walk.other_count && blockIdx.y == 0)
                    row[key] = ds[j][2 * half + column] + (adds ? row[key] : 0);
            }
        }
    }

    template <bool IS_LAST, int TILES> INLINE void use(const Item &item, int first, int own_stage, int stage) {
        const auto keys = walk.streamed<FEATURES>(K, item, first, stage, 0);
        L p[TILES][4], d[TILES][4];
        walk.score<IS_LAST>(p, walk.own<FEATURES>(Q, item, own_stage, 0).of_warp(), keys, item, first);
        dot_rows(d, walk.own<VALUE_FEATURES>(DOUT, item, own_stage, 1).of_warp(),
                 walk.streamed<VALUE_FEATURES>(V, item, first, stage, 1));
        EACH(j, TILES) EACH(e, 4) {
            p[j][e] = exponential(p[j][e] - notes[e / 2].top - notes[e / 2].log_total);
            d[j][e] *= walk.survival(item, first, j, e);
            if (SINGLE) // whole rows are at hand, so the output need not be read
                notes[e / 2].dot += p[j][e] * d[j][e];
        }
        if (SINGLE)
            EACH(half, 2) notes[half].dot = sum_of_quad(notes[half].dot);
        EACH(j, TILES) EACH(e, 4) d[j][e] = p[j][e] * (d[j][e] - notes[e / 2].dot);
        if constexpr (WANTS_DBIAS && SINGLE)
            EACH(j, TILES) EACH(e, 4) dbias[j][e] += d[j][e];
        else if constexpr (WANTS_DBIAS)
            store_dbias(d, first, !is_first);
        mix_rows(dq, d, keys);
    }

    INLINE void end(const Item &item, int own_stage) const {
        EACH(half, 2) if (pair() == 0 && blockIdx.y == 0 && walk.own_token(half) < walk.own_count)
            address<Note>(walk.args[NOTES])[walk.query_number(item, walk.own_token(half))] = notes[half];
        walk.own<FEATURES>(DQ, item, own_stage, 0).of_warp().store(dq, L(walk.problem.scale), L(walk.problem.scale));
    }
    INLINE void finish() const {
        if constexpr (WANTS_DBIAS && SINGLE)
            store_dbias(dbias, 0, false);
    }
};
#else
// The gradients of the keys and values. Its scores are transposed: a row for each key.
struct Gradient {
    const Walk &walk;
    L dk[KEY_CHUNK / 8][4], dv[VALUE_CHUNK / 8][4];

    INLINE void fetch_own(const Item &item, int stage) const {
        walk.own<FEATURES>(K, item, stage, 0).fetch<OWN>();
        walk.own<VALUE_FEATURES>(V, item, stage, 1).fetch<OWN>();
    }
    INLINE void fetch(const Item &item, int first, int stage) const {
        enum { PIECES = sizeof(Note) / 16 };
        walk.streamed<FEATURES>(Q, item, first, stage, 0).fetch<BLOCK>();
        walk.streamed<VALUE_FEATURES>(DOUT, item, first, stage, 1).fetch<BLOCK>();
        const Note *notes = address<Note>(walk.args[NOTES]) + walk.query_number(item, first);
        for (int i = threadIdx.x; i < PIECES * BLOCK; i += THREADS)
            copy_to_shared<u32, 4>((u32 *)walk.notes(stage) + 4 * i, (const u32 *)notes + 4 * i,
                                   first + i / PIECES < walk.other_count);
    }
    INLINE void begin(const Item &, bool) {
        EACH(j, KEY_CHUNK / 8) EACH(e, 4) dk[j][e] = 0;
        EACH(j, VALUE_CHUNK / 8) EACH(e, 4) dv[j][e] = 0;
    }

    template <bool IS_LAST, int TILES> INLINE void use(const Item &item, int first, int own_stage, int stage) {
        const auto queries = walk.streamed<FEATURES>(Q, item, first, stage, 0);
        const auto douts = walk.streamed<VALUE_FEATURES>(DOUT, item, first, stage, 1);
        L p[TILES][4], d[TILES][4];
        walk.score<IS_LAST>(p, walk.own<FEATURES>(K, item, own_stage, 0).of_warp(), queries, item, first);
        dot_rows(d, walk.own<VALUE_FEATURES>(V, item, own_stage, 1).of_warp(), douts);
        EACH(j, TILES) EACH(e, 4) {
            const Note note = walk.notes(stage)[8 * j + pair() + e % 2];
            const L probability = exponential(p[j][e] - note.top - note.log_total);
            const L survival = walk.survival(item, first, j, e);
            p[j][e] = probability * survival;
            d[j][e] = probability * (d[j][e] * survival - note.dot);
        }
        mix_rows(dv, p, douts);
        mix_rows(dk, d, queries);
    }

    INLINE void end(const Item &item, int own_stage) const {
        walk.own<FEATURES>(DK, item, own_stage, 0).of_warp().store(dk, L(walk.problem.scale), L(walk.problem.scale));
        walk.own<VALUE_FEATURES>(DV, item, own_stage, 1).of_warp().store(dv, L(1), L(1));
    }
    INLINE void finish() const {}
};
#endif

KERNEL(RESIDENT) {
    Walk walk{words.at, *(const Problem *)&words.at[SIZES]};
    Gradient head{walk};
    walk.run(head);
    head.finish();
}
