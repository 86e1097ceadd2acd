#include "backends/cuda/emit.h"

#include <stdio.h>
#include <stdlib.h>

enum { BY_LANE = 1, BY_LOOP = 2 };

typedef struct {
    char chars[48];
} Name;

typedef struct {
    Text *text;
    const Map *map;
    const Walk *walk;
    int last;                      // axis
    bool lanes_are_looped;         // so a reduction merges them
    int layouts[MAP_MAX_OPERANDS]; // the first operand with the same strides
    uint8_t varies[MAP_MAX_CODE];
    bool used[MAP_MAX_CODE];
    Name valid; // how many lanes exist
} Emitter;

#define WRITE(...) text_add(e->text, __VA_ARGS__)

PRINTF_LIKE(1) static Name name(const char *format, ...) {
    Name result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.chars, sizeof result.chars, format, arguments);
    va_end(arguments);
    return result;
}

const char *cuda_type(DType dtype) { return dtype == BK_BOOL ? "boolean" : dtype_name(dtype); }

int add_size(Sizes *sizes, int64_t value) {
    sizes->values[sizes->count] = value;
    return sizes->count++;
}

static Name size_text(const Emitter *e, int64_t value) {
    return e->walk->sizes ? name("offset(sizes[%d])", add_size(e->walk->sizes, value))
                          : name("offset(%" PRId64 ")", value);
}

// ---- What is known of a map ----

bool map_needs_wide_offsets(const Map *map) {
    const int64_t limit = INT32_MAX / 2; // leaves room for positions just past the end
    bool wide = shape_product(map->shape, map->rank) > limit;
    for (int i = 0; i < map_operand_count(map); i++) {
        int64_t reach = 0;
        for (int axis = 0; axis < map->rank; axis++)
            reach += (map->shape[axis] - 1) * llabs(map->operands[i].strides[axis]);
        wide |= reach > limit;
    }
    return wide;
}

bool operand_is_vector(const Map *map, const Operand *operand, int lanes) {
    if (lanes == 1)
        return true;
    const int size = dtype_size(operand->dtype), bytes = MIN(lanes * size, 16);
    bool whole = operand->strides[map->rank - 1] == 1 && operand->alignment >= bytes;
    for (int axis = 0; axis < map->rank - 1; axis++)
        whole &= map->shape[axis] == 1 || operand->strides[axis] * size % bytes == 0;
    return whole;
}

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

#define FOR_OUTPUTS(i, map) for (int i = (map)->input_count; i < map_operand_count(map); i++)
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

// Sums of f32 only, since in f64 their order all but never shows.
bool fold_may_be_unordered(const Map *map, const JobModes *modes) {
    bool may = !modes->deterministic;
    FOR_ACCUMULATORS(i, map)
    may &=
        accumulator_lane(map, i) == BK_F32 && (map->operands[i].reduce == REDUCE_SUM || is_moment(&map->operands[i]));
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

static int64_t stride_of(const Emitter *e, int operand, int axis) {
    const Operand *o = &e->map->operands[operand];
    return o->kind == OPERAND_SCALAR || (e->map->shape[axis] == 1 && !e->walk->ragged) ? 0 : o->strides[axis];
}

static bool is_fed(const Emitter *e, int operand) { return e->walk->role == ROLE_EPILOGUE && operand == 0; }

static int operand_varies(const Emitter *e, int operand) {
    int varies = is_fed(e, operand) ? BY_LANE | BY_LOOP : stride_of(e, operand, e->last) ? BY_LANE : 0;
    for (int i = 0; i < e->walk->looped_count; i++)
        varies |= stride_of(e, operand, e->walk->looped[i]) ? BY_LOOP : 0;
    return varies;
}

static int argument(const Instruction *instruction, int i) {
    return i == 0 ? instruction->a : i == 1 ? instruction->b : instruction->c;
}

static void analyse(Emitter *e) {
    const Map *map = e->map;
    for (int i = 0; i < map_operand_count(map); i++)
        for (int other = e->layouts[i] = i; other >= 0; other--) {
            bool same = true;
            for (int axis = 0; axis < map->rank; axis++)
                same &= stride_of(e, i, axis) == stride_of(e, other, axis);
            e->layouts[i] = same ? other : e->layouts[i];
        }
    for (int i = 0; i < map->length; i++) {
        e->varies[i] = map->code[i].code == CODE_LOAD ? (uint8_t)operand_varies(e, map->code[i].a) : 0;
        for (int a = 0; a < code_arity(map->code[i].code); a++)
            e->varies[i] |= e->varies[argument(&map->code[i], a)];
    }
    FOR_OUTPUTS(i, map) e->used[map->operands[i].value] = true;
    for (int i = map->length - 1; i >= 0; i--) {
        e->used[i] |= map->code[i].code == CODE_CHECK;
        for (int a = 0; e->used[i] && a < code_arity(map->code[i].code); a++)
            e->used[argument(&map->code[i], a)] = true;
    }
}

// ---- Positions ----

static int64_t reciprocal(int64_t extent) {
    int shift = 0;
    while (shift < 31 && (1LL << shift) < extent)
        shift++;
    const uint64_t excess = extent <= INT32_MAX ? (1ULL << shift) - (uint64_t)extent : 0;
    return (int64_t)((uint64_t)shift << 32 | (uint32_t)((excess << 32) / (uint64_t)extent + 1));
}

// Splits `rest` into coordinates, and sets each layout's `<target>N` to its offset plus `<base>N`.
static void write_offsets(Emitter *e, const int *axes, int count, const char *target, const char *base) {
    for (int i = count - 1; i >= 0; i--) {
        const int lanes = axes[i] == e->last ? e->walk->lanes : 1;
        const int64_t extent = e->map->shape[axes[i]] / lanes;
        WRITE("const offset c%d = %d * ", axes[i], lanes);
        if (i == 0)
            WRITE("rest;\n");
        else if (e->walk->sizes)
            WRITE("peel(rest, %s, sizes[%d]);\n", size_text(e, extent).chars,
                  add_size(e->walk->sizes, reciprocal(extent)));
        else
            WRITE("peel(rest, %s);\n", size_text(e, extent).chars);
    }
    for (int operand = 0; operand < map_operand_count(e->map); operand++) {
        if (e->layouts[operand] != operand)
            continue;
        WRITE("%s%d = %s", target, operand, base ? name("%s%d", base, operand).chars : "0");
        for (int i = 0; i < count; i++) {
            const int64_t stride = stride_of(e, operand, axes[i]);
            if (stride)
                WRITE(" + c%d * %s", axes[i], stride == 1 ? "1" : size_text(e, stride).chars);
        }
        WRITE(";\n");
    }
}

static Name arg_text(const Emitter *e, int operand) { return name("args[%d]", e->walk->args[operand]); }

// Moves `vector` from (`whole` is "load", `parts` "gather") or to an operand's memory, at `<at>N`.
static void write_access(Emitter *e, int operand, const char *vector, const char *at, const char *whole,
                         const char *parts) {
    const Operand *o = &e->map->operands[operand];
    const int layout = e->layouts[operand];
    WRITE("{ auto *p = address<%s>(%s) + %s%d; ", cuda_type(o->dtype), arg_text(e, operand).chars, at, layout);
    if (!stride_of(e, operand, e->last) && operand < e->map->input_count)
        WRITE("%s.load(p); }\n", vector);
    else if (operand_is_vector(e->map, o, e->walk->lanes))
        WRITE("if (%s == LANES) %s.%s(p); else %s.%s(p, 1, %s); }\n", e->valid.chars, vector, whole, vector, parts,
              e->valid.chars);
    else
        WRITE("%s.%s(p, step%d(), %s); }\n", vector, parts, layout, e->valid.chars);
}

// ---- Instructions ----

static void write_functions(Emitter *e) {
    static const char *const bodies[CODE_COUNT][2] = {
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = {#floating, #integer},
        INSTRUCTIONS(ROW)
#undef ROW
    };
    bool written[CODE_COUNT][BK_BOOL] = {0};
    for (int i = 0; i < e->map->length; i++) {
        const int code = e->map->code[i].code, lane = e->map->code[i].lane;
        if (!e->used[i] || !bodies[code][0] || written[code][lane])
            continue;
        written[code][lane] = true;
        const char *type = cuda_type(lane), *body = bodies[code][lane == BK_I64];
        WRITE("static INLINE %s %s_%s(%s a, %s b = 0, %s c = 0) { typedef %s real; return %s; }\n", type,
              code_name(code), type, type, type, type, type, strcmp(body, "NO_INT") == 0 ? "0" : body);
    }
}

static Name value_text(const Emitter *e, int value) {
    return name(e->varies[value] & BY_LANE ? "v%d[i]" : "v%d", value);
}

static void write_load(Emitter *e, int operand, const char *lane) {
    const Operand *o = &e->map->operands[operand];
    const int varies = operand_varies(e, operand), layout = e->layouts[operand];
    const Name arg = arg_text(e, operand);
    if (o->kind == OPERAND_MEMORY)
        WRITE("%sx%d.get<%s>(%s)", varies & BY_LOOP ? "in." : "", operand, lane, varies & BY_LANE ? "i" : "0");
    else if (o->kind == OPERAND_INDEX)
        WRITE("convert<%s>(%s + (%s%d + %s * step%d()))", lane, arg.chars, varies & BY_LOOP ? "in.at" : "fixed", layout,
              varies & BY_LANE ? "i" : "0", layout);
    else
        WRITE("convert<%s>(%s(%s))", lane, o->dtype == BK_F64 ? "__longlong_as_double" : "i64", arg.chars);
}

// Whether rounding the value to `dtype` would change nothing.
static bool is_exact(const Map *map, int value, DType dtype) {
    const Instruction *in = &map->code[value];
    switch (in->code) {
    case CODE_LOAD:
        return map->operands[in->a].kind == OPERAND_MEMORY && map->operands[in->a].dtype == dtype;
    case CODE_CONSTANT:
        return in->constant == 0;
    case CODE_CAST:
        return in->b == dtype;
    case CODE_RELU:
        return is_exact(map, in->a, dtype);
    case CODE_SELECT:
        return map->code[in->b].code != CODE_SELECT && is_exact(map, in->b, dtype) && is_exact(map, in->c, dtype);
    default:
        return false;
    }
}

static void write_instruction(Emitter *e, int i) {
    const Instruction *in = &e->map->code[i];
    const char *lane = cuda_type(in->lane);
    int64_t bits;
    WRITE("%s%s = ", e->varies[i] & BY_LANE ? "EACH(i, LANES) " : "", value_text(e, i).chars);
    switch (in->code) {
    case CODE_LOAD:
        write_load(e, in->a, lane);
        break;
    case CODE_CONSTANT:
        memcpy(&bits, &in->constant, sizeof bits);
        WRITE(in->lane == BK_I64 ? "%s(0x%" PRIx64 "ULL)" : "%s(__longlong_as_double(0x%" PRIx64 "ULL))", lane,
              (uint64_t)(in->lane == BK_I64 ? float_to_int(in->constant) : bits));
        break;
    case CODE_CAST:
        if (in->lane == BK_F32 && e->map->code[in->a].lane == BK_F32 && is_exact(e->map, in->a, in->b))
            WRITE("%s", value_text(e, in->a).chars);
        else
            WRITE("rounded<%s, %s>(%s)", lane, cuda_type(in->b), value_text(e, in->a).chars);
        break;
    case CODE_UNIFORM:
        WRITE("uniform<%s>(%s, %s)", lane, value_text(e, in->a).chars, value_text(e, in->b).chars);
        break;
    case CODE_CHECK:
        if (e->varies[i] & BY_LANE)
            WRITE("i >= %s ? 0 : ", e->valid.chars);
        WRITE("checked(%s, %s, words[FAULT])", value_text(e, in->a).chars, value_text(e, in->b).chars);
        break;
    default:
        WRITE("%s_%s(", code_name(in->code), lane);
        for (int a = 0; a < code_arity(in->code); a++)
            WRITE("%s%s", a ? ", " : "", value_text(e, argument(in, a)).chars);
        WRITE(")");
    }
    WRITE(";\n");
}

static void declare_values(Emitter *e, int by_loop) {
    for (int i = 0; i < e->map->length; i++)
        if (e->used[i] && (e->varies[i] & BY_LOOP) == by_loop)
            WRITE("%s v%d%s;\n", cuda_type(e->map->code[i].lane), i, e->varies[i] & BY_LANE ? "[LANES]" : "");
}

static void write_instructions(Emitter *e, int by_loop) {
    for (int i = 0; i < e->map->length; i++)
        if (e->used[i] && (e->varies[i] & BY_LOOP) == by_loop)
            write_instruction(e, i);
}

#define FOR_LOADED(i, e, by_loop)                                                                                      \
    for (int i = 0; i < (e)->map->input_count; i++)                                                                    \
        if ((e)->map->operands[i].kind == OPERAND_MEMORY && (operand_varies(e, i) & BY_LOOP) == (by_loop))

static void declare_inputs(Emitter *e, int by_loop) {
    FOR_LOADED(i, e, by_loop)
    WRITE("Vec<%s, %s> x%d;\n", cuda_type(e->map->operands[i].dtype), operand_varies(e, i) & BY_LANE ? "LANES" : "1",
          i);
}

// ---- The struct's parts ----

static void write_members(Emitter *e) {
    static const char *const accumulators[] = {"", "Sum", "Max", "Min", "Mean", "Moments"};
    const Map *map = e->map;
    WRITE("enum { LANES = %d, REDUCES = %d, HAS_FIXED = %d };\nconst i64 *args, *sizes, *words;\n", e->walk->lanes,
          map_reduces(map), e->walk->fixed_count > 0);
    WRITE("struct Loaded {\nint valid;\n");
    for (int i = 0; i < map_operand_count(map); i++)
        if (e->layouts[i] == i)
            WRITE("offset at%d;\n", i);
    declare_inputs(e, BY_LOOP);
    WRITE("};\n");
    for (int i = 0; i < map_operand_count(map); i++) {
        const int64_t stride = stride_of(e, i, e->last);
        if (e->layouts[i] == i)
            WRITE("offset fixed%d;\nINLINE offset step%d() const { return %s; }\n", i, i,
                  stride == 0   ? "0"
                  : stride == 1 ? "1"
                                : size_text(e, stride).chars);
    }
    declare_values(e, 0);
    FOR_ACCUMULATORS(i, map)
    WRITE("typedef %s<%s> A%d;\nA%d a%d[LANES];\n", accumulators[map->operands[i].reduce],
          cuda_type(accumulator_lane(map, i)), i, i, i);
    WRITE("int seen[%s];\n", e->walk->ragged ? "LANES" : "1");
    write_functions(e);
}

static void write_start(Emitter *e) {
    WRITE("INLINE void locate(offset rest) {\n");
    write_offsets(e, e->walk->fixed, e->walk->fixed_count, "fixed", NULL);
    WRITE("}\nINLINE void start() {\n");
    e->valid = name("LANES");
    declare_inputs(e, 0);
    FOR_LOADED(i, e, 0) write_access(e, i, name("x%d", i).chars, "fixed", "load", "gather");
    write_instructions(e, 0);
    WRITE("}\n");
}

static void write_loop_load(Emitter *e) {
    WRITE("INLINE void load(Loaded &in, offset rest) const {\n");
    e->valid = name(e->walk->ragged ? "in.valid" : "LANES");
    if (e->walk->ragged)
        WRITE("in.valid = min(%s - rest * LANES, offset(LANES));\n", size_text(e, e->map->shape[0]).chars);
    write_offsets(e, e->walk->looped, e->walk->looped_count, "in.at", "fixed");
    FOR_LOADED(i, e, BY_LOOP) if (!is_fed(e, i)) write_access(e, i, name("in.x%d", i).chars, "in.at", "load", "gather");
    WRITE("}\n");
}

static void write_accumulation(Emitter *e) {
    WRITE(e->walk->ragged ? "EACH(i, LANES) if (i < in.valid) {\nif (!seen[i]++) {\n"
                          : "const bool first = !seen[0]++;\nEACH(i, LANES) {\nif (first) {\n");
    FOR_ACCUMULATORS(i, e->map) WRITE("a%d[i].begin(%s);\n", i, value_text(e, e->map->operands[i].value).chars);
    WRITE("}\n");
    FOR_ACCUMULATORS(i, e->map) WRITE("a%d[i].add(%s);\n", i, value_text(e, e->map->operands[i].value).chars);
    WRITE("}\n");
}

static void write_apply(Emitter *e) {
    const Map *map = e->map;
    WRITE("INLINE auto apply(const Loaded &in) {\n");
    declare_values(e, BY_LOOP);
    write_instructions(e, BY_LOOP);
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        const Instruction *value = &map->code[output->value];
        if (output->reduce)
            continue;
        WRITE("Vec<%s, LANES> y%d;\n", cuda_type(output->dtype), i);
        const bool is_copy = value->code == CODE_LOAD && map->operands[value->a].kind == OPERAND_MEMORY &&
                             map->operands[value->a].dtype == output->dtype && output->dtype != BK_BOOL &&
                             value->lane == dtype_lane(output->dtype) &&
                             e->varies[output->value] == (BY_LANE | BY_LOOP);
        if (is_copy)
            WRITE("y%d = in.x%d;\n", i, value->a);
        else
            WRITE("{ %s y[LANES]; EACH(i, LANES) y[i] = %s; y%d.set(y); }\n", cuda_type(value->lane),
                  value_text(e, output->value).chars, i);
        if (e->walk->role == ROLE_PROLOGUE)
            WRITE("return y%d;\n", i);
        else
            write_access(e, i, name("y%d", i).chars, "in.at", "store", "scatter");
    }
    if (map_reduces(map))
        write_accumulation(e);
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

static void write_finish(Emitter *e) {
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

void emit_map(Text *text, const Map *map, const Walk *walk) {
    Emitter emitter = {.text = text, .map = map, .walk = walk, .last = map->rank - 1}, *e = &emitter;
    for (int i = 0; i < walk->looped_count; i++)
        e->lanes_are_looped |= walk->looped[i] == e->last;
    analyse(e);
    WRITE("struct %s {\n", walk->name);
    write_members(e);
    write_start(e);
    write_loop_load(e);
    write_apply(e);
    write_finish(e);
    WRITE("};\n");
}
