// A map's reductions: the room that they need, and the text that drives kernels/reduce.cuh.
#include "backends/cuda/emit/emitter.h"

static bool is_moment(const Operand *output) {
    return output->reduce == REDUCE_MEAN || output->reduce == REDUCE_VARIANCE;
}

// The output whose accumulator serves output `i`: a mean comes with the variance of the same value.
static int accumulator_of(const Map *map, int i) {
    for (int other = map->input_count; other < map_operand_count(map) && is_moment(&map->operands[i]); other++)
        if (map->operands[other].reduce == REDUCE_VARIANCE && map->operands[other].value == map->operands[i].value)
            return other;
    return i;
}

#define FOR_ACCUMULATORS(i, map) FOR_OUTPUTS(i, map) if ((map)->operands[i].reduce && accumulator_of(map, i) == (i))

static DType accumulator_lane(const Map *map, int i) {
    const DType lane = map->code[map->operands[i].value].lane;
    return is_moment(&map->operands[i]) && lane == BK_I64 ? BK_F64 : lane;
}

static int total_bytes(const Map *map, int i) {
    const int reduce = map->operands[i].reduce;
    return dtype_size(accumulator_lane(map, i)) * (reduce == REDUCE_VARIANCE ? 4 : reduce == REDUCE_MEAN ? 2 : 1);
}

unsigned fold_shared_bytes(const Map *map, int lanes, unsigned threads) {
    int largest = 0;
    FOR_ACCUMULATORS(i, map) largest = MAX(largest, total_bytes(map, i));
    return threads * (unsigned)(lanes * largest);
}

// Only sums of f32 qualify: they are added up in f64, where their order almost never changes the rounded result.
bool fold_may_be_unordered(const Map *map, const JobModes *modes) {
    bool may = !modes->deterministic;
    FOR_ACCUMULATORS(i, map) {
        const Operand *output = &map->operands[i];
        may &= accumulator_lane(map, i) == BK_F32 && (output->reduce == REDUCE_SUM || is_moment(output));
    }
    return may;
}

static int pooled_sums(const Operand *accumulator) { return accumulator->reduce == REDUCE_VARIANCE ? 2 : 1; }

void fold_reserve(Recipe *recipe, const Map *map, Walk *walk, int64_t groups, int64_t splits, int64_t width) {
    enum { POOL_COPIES = 4, POOL_HEADER = 4 }; // as in reduce.cuh
    int64_t bytes = 0, sums = 0;
    FOR_ACCUMULATORS(i, map) {
        bytes += round_up(total_bytes(map, i), 16);
        sums += pooled_sums(&map->operands[i]);
    }
    const int64_t pool_words = 2 * groups * (POOL_HEADER + POOL_COPIES * sums * width);
    walk->unordered &= splits == 1 || pool_words <= COUNTER_COUNT;
    if (splits == 1)
        return;
    recipe->counter_count = (int)(walk->unordered ? pool_words : round_up(groups, 2));
    recipe->workspace_bytes = walk->unordered ? 0 : (size_t)(groups * splits * width * bytes);
}

// ---- Text ----

// Kernels call `centre` before each batch of values, which keeps the branch out of their unrolled loops.
static void write_centring(Emitter *e) {
    const Map *map = e->map;
    WRITE("int centred;\nINLINE void centre() {\nif (!is_due_for_centring(seen[0], centred)) return;\n"
          "centred = seen[0];\n");
    FOR_ACCUMULATORS(i, map)
    if (is_moment(&map->operands[i]))
        WRITE("EACH(i, LANES) a%d[i].centre(seen[%s]);\n", i, e->walk->ragged ? "i" : "0");
    WRITE("}\n");
}

void declare_accumulators(Emitter *e) {
    static const char *const accumulators[] = {"", "Sum", "Max", "Min", "Mean", "Moments"};
    const Map *map = e->map;
    FOR_ACCUMULATORS(i, map)
    WRITE("typedef %s<%s> A%d;\nA%d a%d[LANES];\n", accumulators[map->operands[i].reduce],
          cuda_type(accumulator_lane(map, i)), i, i, i);
    WRITE("int seen[%s];\n", e->walk->ragged ? "LANES" : "1");
    write_centring(e);
}

void write_accumulation(Emitter *e) {
    WRITE(e->walk->ragged ? "EACH(i, LANES) if (i < in.valid) {\nif (!seen[i]++) {\n"
                          : "const bool first = !seen[0]++;\nEACH(i, LANES) {\nif (first) {\n");
    FOR_ACCUMULATORS(i, e->map) WRITE("a%d[i].begin(%s);\n", i, value_text(e, e->map->operands[i].value).chars);
    WRITE("}\n");
    FOR_ACCUMULATORS(i, e->map) WRITE("a%d[i].add(%s);\n", i, value_text(e, e->map->operands[i].value).chars);
    WRITE("}\n");
}

static void write_totals(Emitter *e) {
    const Map *map = e->map;
    WRITE("struct Totals {\n");
    FOR_ACCUMULATORS(i, map) WRITE("A%d::Total t%d;\n", i, i);
    WRITE("INLINE void merge(const Totals &other) {\n");
    FOR_ACCUMULATORS(i, map) WRITE("t%d = A%d::merge(t%d, other.t%d);\n", i, i, i, i);
    int sums = 0;
    WRITE("}\ntemplate <class Visit> INLINE void each_sum(Visit visit) {\n");
    FOR_ACCUMULATORS(i, map) {
        if (e->walk->unordered)
            WRITE(map->operands[i].reduce == REDUCE_VARIANCE
                      ? "visit(%2$d, t%1$d.sum); visit(%2$d + 1, t%1$d.squares);\n"
                      : "visit(%2$d, t%1$d);\n",
                  i, sums);
        sums += pooled_sums(&map->operands[i]);
    }
    WRITE("}\nenum { SUMS = %d };\n};\n", sums);
    WRITE("INLINE void write(const Totals &totals, int lane, f64 count) const {\n");
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        const char *type = cuda_type(output->dtype);
        const int source = accumulator_of(map, i);
        if (!output->reduce)
            continue;
        WRITE("address<%s>(%s)[fixed%d + lane * step%d()] = convert<%s>(", type, arg_text(e, i).chars, e->layouts[i],
              e->layouts[i], type);
        if (is_moment(output))
            WRITE("A%d::%s(totals.t%d, count));\n", source, output->reduce == REDUCE_MEAN ? "mean" : "variance",
                  source);
        else
            WRITE("totals.t%d);\n", source);
    }
    WRITE("}\n");
}

void write_finish(Emitter *e) {
    const Map *map = e->map;
    if (!map_reduces(map)) {
        WRITE("INLINE void finish(const Fold &, offset, f64) {}\n");
        return;
    }
    write_totals(e);
    WRITE("INLINE void finish(const Fold &fold, offset fixed_count, f64 count) {\nenum { N = %s };\nTotals totals;\n",
          e->lanes_are_looped ? "1" : "LANES");
    FOR_ACCUMULATORS(i, map) {
        WRITE("A%d::Total m%d[N];\nEACH(i, LANES) { const auto t = a%d[i].total(seen[%s]); ", i, i, i,
              e->walk->ragged ? "i" : "0");
        WRITE("m%d[i %% N] = i < N ? t : A%d::merge(m%d[0], t); }\n", i, i, i);
        if (!e->walk->alone)
            WRITE("totals.t%d = fold.across_block<A%d>(m%d);\n", i, i, i);
    }
    if (e->walk->alone) {
        WRITE("if (fold.row == 0 && offset(fold.group) * fold.columns + fold.column < fixed_count) EACH(i, N) {\n");
        FOR_ACCUMULATORS(i, map) WRITE("totals.t%d = m%d[i];\n", i, i);
        WRITE("write(totals, i, count);\n}\n}\n");
        return;
    }
    WRITE("if (fold.splits > 1) {\nif (!fold.%s<N>(totals)) return;\n", e->walk->unordered ? "pool" : "hand_over");
    FOR_ACCUMULATORS(i, map)
    if (!e->walk->unordered)
        WRITE("totals.t%d = fold.across_shares<A%d, N>(totals.t%d);\n", i, i, i);
    WRITE("}\nconst offset fixed = offset(fold.group) * fold.columns + threadIdx.x / N;\n"
          "if (threadIdx.x >= fold.columns * N || fixed >= fixed_count) return;\n"
          "locate(fixed);\nwrite(totals, threadIdx.x %% N, count);\n}\n");
}
