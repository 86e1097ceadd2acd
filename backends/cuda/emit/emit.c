// A map's struct: its members, its positions, and its loads and stores.
#include <stdlib.h>

#include "backends/cuda/emit/emitter.h"

const char *cuda_type(DType dtype) { return dtype == BK_BOOL ? "boolean" : dtype_name(dtype); }

int add_size(Sizes *sizes, int64_t value) {
    sizes->values[sizes->count] = value;
    return sizes->count++;
}

Name size_text(const Emitter *e, int64_t value) {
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

void analyse_map(Emitter *e) {
    const Map *map = e->map;
    for (int i = 0; i < map_operand_count(map); i++)
        for (int other = e->layouts[i] = i; other >= 0; other--) {
            bool same = map->operands[i].rotated == map->operands[other].rotated;
            for (int axis = 0; axis < map->rank; axis++)
                same &= stride_of(e, i, axis) == stride_of(e, other, axis);
            e->layouts[i] = same ? other : e->layouts[i];
        }
    for (int i = 0; i < map->length; i++) {
        e->varies[i] = map->code[i].code == CODE_LOAD ? (uint8_t)operand_varies(e, map->code[i].a) : 0;
        for (int a = 0; a < code_arity(map->code[i].code); a++)
            e->varies[i] |= e->varies[argument(&map->code[i], a)];
        if (map->code[i].code == CODE_ROW)
            e->varies[i] = BY_LOOP;
    }
    FOR_OUTPUTS(i, map) e->used[map->operands[i].value] = true;
    for (int i = map->length - 1; i >= 0; i--) {
        e->used[i] |= map->code[i].code == CODE_CHECK;
        for (int a = 0; e->used[i] && a < code_arity(map->code[i].code); a++)
            e->used[argument(&map->code[i], a)] = true;
    }
}

// ---- Positions ----

int64_t reciprocal(int64_t extent) {
    int shift = 0;
    while (shift < 31 && (1LL << shift) < extent)
        shift++;
    const uint64_t excess = extent <= INT32_MAX ? (1ULL << shift) - (uint64_t)extent : 0;
    return (int64_t)((uint64_t)shift << 32 | (uint32_t)((excess << 32) / (uint64_t)extent + 1));
}

void write_offsets(Emitter *e, const int *axes, int count, const char *target, const char *base, bool rotated) {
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
    FOR_LAYOUTS(operand, e) {
        if (e->map->operands[operand].rotated != rotated)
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

static void declare_inputs(Emitter *e, int by_loop) {
    FOR_LOADED(i, e, by_loop)
    WRITE("Vec<%s, %s> x%d;\n", cuda_type(e->map->operands[i].dtype), operand_varies(e, i) & BY_LANE ? "LANES" : "1",
          i);
}

// ---- The struct's parts ----

static void write_members(Emitter *e) {
    const Map *map = e->map;
    WRITE("enum { LANES = %d, REDUCES = %d, HAS_FIXED = %d };\nconst i64 *args, *sizes, *words;\n", e->walk->lanes,
          map_reduces(map), e->walk->fixed_count > 0);
    WRITE("struct Loaded {\nint valid;\n");
    FOR_LAYOUTS(i, e) WRITE("offset at%d;\n", i);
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
    declare_accumulators(e);
    write_functions(e);
}

static void write_start(Emitter *e) {
    WRITE("INLINE void locate(offset rest) {\n");
    write_offsets(e, e->walk->fixed, e->walk->fixed_count, "fixed", NULL, false);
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
    write_offsets(e, e->walk->looped, e->walk->looped_count, "in.at", "fixed", false);
    FOR_LOADED(i, e, BY_LOOP) if (!is_fed(e, i)) write_access(e, i, name("in.x%d", i).chars, "in.at", "load", "gather");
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
        if (e->walk->role == ROLE_PROLOGUE || e->walk->role == ROLE_LINK)
            WRITE("return y%d;\n", i);
        else
            write_access(e, i, name("y%d", i).chars, "in.at", "store", "scatter");
    }
    if (map_reduces(map))
        write_accumulation(e);
    WRITE("}\n");
}

void emit_map(Text *text, const Map *map, const Walk *walk) {
    Emitter emitter = {.text = text, .map = map, .walk = walk, .last = map->rank - 1}, *e = &emitter;
    for (int i = 0; i < walk->looped_count; i++)
        e->lanes_are_looped |= walk->looped[i] == e->last;
    analyse_map(e);
    WRITE("struct %s {\n", walk->name);
    write_members(e);
    write_start(e);
    write_loop_load(e);
    write_apply(e);
    write_finish(e);
    WRITE("};\n");
}
