// A row map's struct, which kernels/row_map.cuh drives. Its rows are the looped positions, and its lanes are a
// thread's share of a row.
#include "backends/rows.h"
#include "backends/cuda/emit/emitter.h"

static Name share_type(const Emitter *e, int operand, int width) {
    const Operand *o = &e->map->operands[operand];
    return name("Share<%s, %d>", cuda_type(o->dtype), operand_is_vector(e->map, o, width));
}

static Name row_address(const Emitter *e, int operand, const char *at) {
    return name("address<%s>(%s) + %s%d", cuda_type(e->map->operands[operand].dtype), arg_text(e, operand).chars, at,
                e->layouts[operand]);
}

static void declare_inputs(Emitter *e, int by_loop, int width) {
    FOR_LOADED(i, e, by_loop) {
        if (operand_varies(e, i) & BY_LANE)
            WRITE("%s x%d;\n", share_type(e, i, width).chars, i);
        else
            WRITE("Vec<%s, 1> x%d;\n", cuda_type(e->map->operands[i].dtype), i);
    }
}

static void write_members(Emitter *e, int width) {
    const Map *map = e->map;
    WRITE("const i64 *args, *sizes, *words;\nstruct Loaded {\nbool counts;\n");
    FOR_LAYOUTS(i, e) WRITE("offset at%d;\n", i);
    declare_inputs(e, BY_LOOP, width);
    WRITE("};\n");
    FOR_LAYOUTS(i, e)
    WRITE("static constexpr offset fixed%d = 0;\nINLINE offset step%d() const { return %s; }\n", i, i,
          map->operands[i].kind == OPERAND_INDEX ? size_text(e, stride_of(e, i, e->last)).chars : "1");
    declare_values(e, 0);
    FOR_OUTPUTS(i, map)
    if (map->operands[i].reduce)
        WRITE("%s a%d[LANES];\n", cuda_type(output_lane(map, i)), i);
    write_functions(e);
}

static void write_start(Emitter *e, int width) {
    WRITE("INLINE void start() {\n");
    declare_inputs(e, 0, width);
    FOR_LOADED(i, e, 0) WRITE("x%d.load(%s);\n", i, row_address(e, i, "fixed").chars);
    write_instructions(e, 0);
    WRITE("}\n");
}

static void write_row_load(Emitter *e, const Rotations *rotations) {
    const Walk *walk = e->walk;
    WRITE("INLINE void load(Loaded &in, offset row) const {\n{\noffset rest = row;\n");
    write_offsets(e, walk->looped, walk->looped_count, "in.at", NULL, false);
    WRITE("}\n");
    for (const Rotation *turn = rotations->items; turn < rotations->items + rotations->count; turn++) {
        const Name period = size_text(e, turn->period), shift = size_text(e, turn->shift);
        WRITE("{ offset rest = row; row += %s - (peel(rest, %s, sizes[%d]) + %s < %s ? 0 : %s); }\n", shift.chars,
              period.chars, add_size(walk->sizes, reciprocal(turn->period)), shift.chars, period.chars, period.chars);
    }
    if (rotations->count) {
        WRITE("offset rest = row;\n");
        write_offsets(e, walk->looped, walk->looped_count, "in.at", NULL, true);
    }
    FOR_LOADED(i, e, BY_LOOP) WRITE("in.x%d.load(%s);\n", i, row_address(e, i, "in.at").chars);
    WRITE("}\n");
}

static void write_apply(Emitter *e, int width) {
    const Map *map = e->map;
    WRITE("INLINE void apply(const Loaded &in) {\n");
    declare_values(e, BY_LOOP);
    write_instructions(e, BY_LOOP);
    // One thread stores a row's own value, perhaps over an input that the others load. A reduction has waited for them.
    bool must_wait = false;
    FOR_OUTPUTS(i, map) must_wait |= !varies_along_row(map, &map->operands[i]) && !row_reduction_count(map);
    WRITE("%sif (!in.counts) return;\n", must_wait ? "__syncthreads();\n" : "");
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        const Name value = value_text(e, output->value), row = row_address(e, i, "in.at");
        if (output->reduce)
            WRITE("EACH(i, LANES) a%d[i] += %s;\n", i, value.chars);
        else if (varies_along_row(map, output))
            WRITE("{ %s y[LANES]; EACH(i, LANES) y[i] = %s; %s::store(%s, y); }\n", cuda_type(output_lane(map, i)),
                  value.chars, share_type(e, i, width).chars, row.chars);
        else
            WRITE("if (team_rank() == 0) *(%s) = convert<%s>(%s);\n", row.chars, cuda_type(output->dtype), value.chars);
    }
    WRITE("}\nINLINE void finish() const {\n");
    FOR_OUTPUTS(i, map)
    if (map->operands[i].reduce)
        WRITE("store_column_sums(address<%s>(%s), a%d);\n", cuda_type(output_lane(map, i)), arg_text(e, i).chars, i);
    WRITE("}\n");
}

static bool is_row_moment(const Instruction *instruction, int value) {
    return instruction->code == CODE_ROW && instruction->a == value &&
           (instruction->b == REDUCE_MEAN || instruction->b == REDUCE_VARIANCE);
}

void write_row_reduction(Emitter *e, int position) {
    static const char *const accumulators[] = {"", "Sum", "Max", "Min"};
    const Instruction *code = e->map->code, *own = &code[position];
    const Name term = value_text(e, own->a);
    if (!is_row_moment(own, own->a)) {
        WRITE("v%d = across_row<%s>([&](int i) { return %s; });\n", position, accumulators[own->b], term.chars);
        return;
    }
    // A mean and a variance of one value are found together.
    bool is_first = true, with_variance = false;
    for (int i = 0; i < e->map->length; i++)
        if (e->used[i] && is_row_moment(&code[i], own->a)) {
            is_first &= i >= position;
            with_variance |= code[i].b == REDUCE_VARIANCE;
        }
    if (is_first)
        WRITE("const auto m%d = row_moments<%d>([&](int i) { return %s; });\n", own->a, with_variance, term.chars);
    WRITE("v%d = m%d.%s;\n", position, own->a, own->b == REDUCE_MEAN ? "mean" : "variance");
}

void emit_row_map(Text *text, const Job *job, int width, Sizes *sizes) {
    const Map *map = job->maps;
    Walk walk = {.role = ROLE_ROWS, .looped_count = map->rank - 1, .sizes = sizes};
    for (int axis = 0; axis < walk.looped_count; axis++)
        walk.looped[axis] = axis;
    for (int i = 0; i < map_operand_count(map); i++)
        walk.args[i] = i;
    Emitter emitter = {.text = text, .map = map, .walk = &walk, .last = map->rank - 1}, *e = &emitter;
    analyse_map(e);
    WRITE("struct Body {\n");
    write_members(e, width);
    write_start(e, width);
    write_row_load(e, &job->rotations);
    write_apply(e, width);
    WRITE("};\n");
}
