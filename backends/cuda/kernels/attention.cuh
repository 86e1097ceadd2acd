// Attention's forward pass, with a running maximum and sum for each query. See attention_parts.cuh.
struct Forward {
    const Walk &walk;
    L top[2], total[2], out[VALUE_CHUNK / 8][4];

    INLINE void fetch_own(const Item &item, int stage) const { walk.own<FEATURES>(Q, item, stage, 0).fetch<OWN>(); }
    INLINE void fetch(const Item &item, int first, int stage) const {
        walk.streamed<FEATURES>(K, item, first, stage, 0).fetch<BLOCK>();
        walk.streamed<VALUE_FEATURES>(V, item, first, stage, 1).fetch<BLOCK>();
    }
    INLINE void begin(const Item &, bool) {
        EACH(half, 2) top[half] = MINUS_INFINITY, total[half] = 0;
        EACH(j, VALUE_CHUNK / 8) EACH(e, 4) out[j][e] = 0;
    }

    // Until a query has met a score above -inf, nothing is subtracted.
    INLINE L shift(int half) const { return top[half] == MINUS_INFINITY ? 0 : top[half]; }

    template <bool IS_LAST, int TILES> INLINE void use(const Item &item, int first, int own_stage, int stage) {
        L s[TILES][4];
        walk.score<IS_LAST>(s, walk.own<FEATURES>(Q, item, own_stage, 0).of_warp(),
                            walk.streamed<FEATURES>(K, item, first, stage, 0), item, first);
        EACH(half, 2) {
            const L before = top[half];
            EACH(j, TILES) top[half] = fmax(top[half], fmax(s[j][2 * half], s[j][2 * half + 1]));
            EACH(i, 2) top[half] = fmax(top[half], __shfl_xor_sync(~0u, top[half], 1 << i));
            if constexpr (!SINGLE) {
                const L fading = exponential(before - shift(half));
                total[half] *= fading;
                EACH(j, VALUE_CHUNK / 8) EACH(column, 2) out[j][2 * half + column] *= fading;
            }
        }
        EACH(j, TILES) EACH(e, 4) {
            s[j][e] = exponential(s[j][e] - shift(e / 2));
            total[e / 2] += s[j][e];
            s[j][e] *= walk.survival(item, first, j, e);
        }
        mix_rows(out, s, walk.streamed<VALUE_FEATURES>(V, item, first, stage, 1));
    }

    INLINE void end(const Item &item, int own_stage) const {
        L scales[2];
        EACH(half, 2) {
            const L sum = sum_of_quad(total[half]);
            scales[half] = sum == 0 && !STRICT_ROWS ? 0 : 1 / sum;
            if (KEEPS_STATISTICS && pair() == 0 && blockIdx.y == 0 && walk.own_token(half) < walk.own_count) {
                L *statistics = address<L>(walk.args[STATISTICS]) + 2 * walk.query_number(item, walk.own_token(half));
                statistics[0] = shift(half);
                statistics[1] = sum != 0 ? log(sum) : L(__uint_as_float(STRICT_ROWS ? 0x7fc00000 : 0x7f800000));
            }
        }
        walk.own<VALUE_FEATURES>(OUT, item, own_stage, 0).of_warp().store(out, scales[0], scales[1]);
    }
};

KERNEL(RESIDENT) {
    Walk walk{words.at, *(const Problem *)&words.at[SIZES]};
    Forward head{walk};
    walk.run(head);
}
