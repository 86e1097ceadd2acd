// From a map's instructions to a program's steps.
#include "backends/cpu/map/compiler.h"
#include "base/platform.h"

enum { NONE = 0, FOREVER = INT16_MAX };     // span 0 is an operand, and so never a result
enum { MAX_TABLES = 2, MAX_SUBTOTALS = 6 }; // each takes registers

static const Lane *lane_of(const Compiler *compiler, DType lane) { return lane_loops(compiler->program->set, lane); }

static void note_read(Compiler *compiler, Level level, int span) {
    Life *life = &compiler->lives[span];
    life->is_used_in_blocks |= level & LEVEL_ROW;
    if (life->level != level)
        life->last_read = FOREVER;
    life->last_read = (int16_t)MAX(life->last_read, compiler->program->steps[level].count);
}

static void add_step(Compiler *compiler, Level level, Step step) {
    note_read(compiler, level, step.a);
    note_read(compiler, level, step.b);
    note_read(compiler, level, step.c);
    compiler->out_of_memory |= !ARRAY_PUSH(&compiler->program->steps[level], step);
}

static uint16_t add_result(Compiler *compiler, Level level, DType dtype, Step step) {
    step.to = (uint16_t)compiler->program->span_count++;
    step.size = (uint8_t)dtype_size(dtype);
    compiler->lives[step.to] = (Life){level, (int16_t)compiler->program->steps[level].count};
    add_step(compiler, level, step);
    return step.to;
}

static uint16_t add_copy(Compiler *compiler, StepKind kind, Level level, DType dtype, uint16_t from) {
    const Move move = mover_of(compiler->program->set, dtype_size(dtype));
    return add_result(compiler, level, dtype, (Step){.kind = kind, .a = from, .move = move});
}

// One of the two types is a lane's.
static uint16_t add_conversion(Compiler *compiler, Level level, uint16_t span, DType from, DType to) {
    if (from == to)
        return span;
    const Compute compute = dtype_lane(to) == to ? lane_of(compiler, to)->arithmetic->load[from]
                                                 : lane_of(compiler, from)->arithmetic->store[to];
    return add_result(compiler, level, to, (Step){.kind = STEP_COMPUTE, .a = span, .compute = compute});
}

static uint16_t dense_span(Compiler *compiler, int position, Level level) {
    Value *value = &compiler->values[position];
    if (value->dense[level] == NONE)
        value->dense[level] = add_copy(compiler, STEP_VIEW, level, compiler->map.code[position].lane, value->home);
    return value->dense[level];
}

// A span with dense columns, and with rows as they come.
static uint16_t columns_span(Compiler *compiler, int position) {
    const Value *value = &compiler->values[position];
    const bool scattered =
        value->home < compiler->program->operand_count && !compiler->program->access.dense_columns[value->home];
    return !(value->level & LEVEL_COLUMN) || scattered ? dense_span(compiler, position, LEVEL_ELEMENT) : value->home;
}

static bool is_stored(const Map *map, int position) {
    FOR_OUTPUTS(i, map) {
        if (map->operands[i].value == position && !map->operands[i].reduce)
            return true;
    }
    return false;
}

// An operand's own span if it can be read where it lies.
static uint16_t add_load(Compiler *compiler, int position) {
    const Instruction *load = &compiler->map.code[position];
    const Operand *operand = &compiler->map.operands[load->a];
    const Level level = compiler->values[position].level;
    uint16_t span = load->a;
    if (operand->kind == OPERAND_INDEX) {
        span = add_result(compiler, level, BK_I64, (Step){.kind = STEP_INDEX, .a = span});
        return add_conversion(compiler, level, span, BK_I64, load->lane);
    }
    if (level == LEVEL_UNIFORM)
        return add_result(compiler, level, load->lane,
                          (Step){.kind = STEP_SCALAR, .a = span, .dtype = operand->dtype, .lane = load->lane});
    if (operand->dtype != load->lane || level == LEVEL_COLUMN) {
        span = add_copy(compiler, STEP_VIEW, level, operand->dtype, span);
        return add_conversion(compiler, level, span, operand->dtype, load->lane);
    }
    // Another output may overwrite this input before it is stored.
    if (level == LEVEL_ELEMENT && compiler->store_count > 1 && is_stored(&compiler->map, position))
        return add_copy(compiler, STEP_COPY, level, load->lane, span);
    return span;
}

static uint16_t add_instruction(Compiler *compiler, int position) {
    Instruction *instruction = &compiler->map.code[position];
    const Level level = compiler->values[position].level;
    if (instruction->code == CODE_LOAD)
        return add_load(compiler, position);
    if (instruction->code == CODE_CONSTANT) {
        Step step = {.kind = STEP_CONSTANT};
        store_float(&step.constant, instruction->lane, 0, instruction->constant);
        return add_result(compiler, level, instruction->lane, step);
    }
    uint16_t spans[3] = {NONE};
    for (int number = 0; number < code_arity(instruction->code); number++)
        spans[number] = dense_span(compiler, *argument(instruction, number), level);
    if (instruction->code == CODE_CAST) {
        const DType from = compiler->map.code[instruction->a].lane;
        const uint16_t rounded = add_conversion(compiler, level, spans[0], from, instruction->b);
        return add_conversion(compiler, level, rounded, instruction->b, instruction->lane);
    }
    const Step step = {.kind = instruction->code == CODE_CHECK ? STEP_CHECK : STEP_COMPUTE,
                       .a = spans[0],
                       .b = spans[1],
                       .c = spans[2],
                       .compute = lane_of(compiler, instruction->lane)->arithmetic->compute[instruction->code]};
    return add_result(compiler, level, instruction->lane, step);
}

static void add_loops(Compiler *compiler, int stage) {
    for (int i = 0; i < compiler->map.length; i++) {
        Value *value = &compiler->values[i];
        if (!value->live || value->stage != stage)
            continue;
        value->home = add_instruction(compiler, i);
        if (value->home >= compiler->program->operand_count)
            value->dense[value->level] = value->home;
    }
}

// An output may be an input, so only the last stage writes to one.
static void add_direct_stores(Compiler *compiler, Run *run, bool *is_source) {
    FOR_OUTPUTS(i, &compiler->map) {
        const Operand *output = &compiler->map.operands[i];
        if (!is_stored_directly(compiler, i))
            continue;
        compiler->stored[i] = true;
        note_read(compiler, LEVEL_ELEMENT, i);
        run->sinks[run->sink_count++] = (Sink){(uint16_t)output->value, (uint16_t)i, output->dtype};
        is_source[output->value] |= !run->is_member[output->value];
        if (run->is_member[output->value] && output->dtype == run->lane)
            compiler->values[output->value].home = (uint16_t)i;
    }
}

static void add_sinks(Compiler *compiler, Run *run, int position, bool is_read_later) {
    const Map *map = &compiler->map;
    const uint8_t lane = (uint8_t)run->lane;
    Value *value = &compiler->values[position];
    FOR_OUTPUTS(i, map)
    is_read_later |= map->operands[i].value == position && !map->operands[i].reduce && !compiler->stored[i];
    FOR_REDUCED(reduced, compiler->program) {
        if (map->operands[reduced->operand].value != position || direct_reduction(compiler, reduced))
            continue;
        const bool sums = reduced->kind == TALLY_SUM && !compiler->program->access.across;
        if (sums && value->subtotal == NONE && compiler->subtotal_count < MAX_SUBTOTALS) {
            compiler->subtotal_count++;
            value->subtotal = add_result(compiler, LEVEL_ELEMENT, lane, (Step){.kind = STEP_SUBTOTAL});
            run->sinks[run->sink_count++] = (Sink){(uint16_t)position, value->subtotal, lane, true};
        }
        is_read_later |= !sums || value->subtotal == NONE;
    }
    if (is_read_later && value->home == NONE) {
        value->home = add_result(compiler, LEVEL_ELEMENT, lane, (Step){.kind = STEP_RESERVE});
        value->dense[LEVEL_ELEMENT] = value->home;
        run->sinks[run->sink_count++] = (Sink){(uint16_t)position, value->home, lane};
    }
}

// The elements of an input that generated code converts, with dense columns.
static uint16_t unconverted_span(Compiler *compiler, uint16_t input) {
    if (compiler->program->access.dense_columns[input])
        return input;
    return add_copy(compiler, STEP_VIEW, LEVEL_ELEMENT, compiler->map.operands[input].dtype, input);
}

static size_t add_function(Compiler *compiler, const Run *run) {
    size_t entry = 0;
    compiler->is_too_large |= !generate(run, compiler->program->set->generated_bytes, &compiler->machine_code, &entry);
    return entry;
}

// Lets the conversion of a value to bytes be looked up, if one byte decides it.
static bool add_table(Compiler *compiler, Run *run, int value) {
    const int key = (int)run->keys[value];
    if (run->tables[value] || key == NO_KEY || key == value || !run->is_member[key] || !run->is_member[value] ||
        compiler->table_count == MAX_TABLES)
        return run->tables[value];
    Program *program = compiler->program;
    Run filling = *run;
    memset(filling.tables, 0, sizeof filling.tables);
    filling.spans[key] = (uint16_t)program->span_count++;
    filling.sinks[0] = (Sink){(uint16_t)value, (uint16_t)program->span_count, BK_U8}; // the next result
    filling.sink_count = 1;
    filling.fills_table = true;
    const Step step = {.kind = STEP_TABLE, .a = filling.spans[key], .entry = add_function(compiler, &filling)};
    run->tables[value] = add_result(compiler, LEVEL_UNIFORM, BK_I64, step);
    compiler->table_count++;
    return true;
}

// From the sinks backwards, since what only a table's value reads needs no table of its own.
static void add_tables(Compiler *compiler, Run *run) {
    find_keys(&compiler->map, compiler->program, run->keys);
    bool is_needed[MAP_MAX_CODE] = {0};
    for (const Sink *sink = run->sinks; sink < run->sinks + run->sink_count; sink++)
        is_needed[is_byte(sink->dtype) && add_table(compiler, run, sink->value) ? run->keys[sink->value]
                                                                                : sink->value] = true;
    for (int i = compiler->map.length - 1; i >= 0; i--) {
        Instruction *instruction = &compiler->map.code[i];
        if (!is_needed[i] || !run->is_member[i])
            continue;
        if (instruction->code == CODE_CAST && is_byte(instruction->b) && add_table(compiler, run, instruction->a))
            is_needed[run->keys[instruction->a]] = true;
        else
            FOR_ARGUMENTS(read, instruction) is_needed[read] = true;
    }
}

static void add_generated(Compiler *compiler, int stage) {
    Map *map = &compiler->map;
    Run run = {map, compiler->facts, compiler->generated_lane, &compiler->program->access};
    bool is_source[MAP_MAX_CODE] = {0}, is_read_later[MAP_MAX_CODE] = {0};
    for (int i = 0; i < map->length; i++) {
        if (!compiler->values[i].live)
            continue;
        run.is_member[i] = compiler->values[i].stage == stage;
        FOR_ARGUMENTS(read, &map->code[i]) {
            is_source[read] |= run.is_member[i] && !run.is_member[read];
            is_read_later[read] |= compiler->values[i].stage > stage;
        }
    }
    if (stage == compiler->last_stage)
        add_direct_stores(compiler, &run, is_source);
    for (int i = 0; i < map->length; i++) {
        run.levels[i] = compiler->values[i].level;
        if (is_source[i] && map->code[i].code != CODE_CONSTANT)
            run.spans[i] = run.levels[i] & LEVEL_COLUMN ? columns_span(compiler, i) : compiler->values[i].home;
        else if (run.is_member[i] && map->code[i].code == CODE_LOAD)
            run.spans[i] = unconverted_span(compiler, map->code[i].a);
        if (run.is_member[i])
            add_sinks(compiler, &run, i, is_read_later[i]);
    }
    add_tables(compiler, &run);
    for (int i = 0; i < map->length; i++) {
        note_read(compiler, LEVEL_ELEMENT, run.spans[i]);
        note_read(compiler, LEVEL_ELEMENT, run.tables[i]);
    }
    add_step(compiler, LEVEL_ELEMENT, (Step){.kind = STEP_GENERATED, .entry = add_function(compiler, &run)});
}

static void add_reductions(Compiler *compiler, int stage) {
    const Program *program = compiler->program;
    FOR_REDUCED(reduced, program) {
        const int position = compiler->map.operands[reduced->operand].value;
        const Value *value = &compiler->values[position];
        const Accumulate direct = direct_reduction(compiler, reduced);
        if (reduced->shares || stage != (direct ? 0 : value->stage))
            continue;
        if (direct) {
            add_step(compiler, LEVEL_ELEMENT,
                     (Step){.kind = STEP_REDUCE,
                            .a = compiler->map.code[position].a,
                            .plane = reduced->plane,
                            .accumulate = direct});
            continue;
        }
        DType lane = compiler->map.code[position].lane;
        Step step = {.kind = STEP_REDUCE, .plane = reduced->plane};
        step.one_row = reduced->kind == TALLY_SUM && value->subtotal != NONE;
        if (lane == BK_I64 && !reduced->integer) {
            const uint16_t integers = dense_span(compiler, position, LEVEL_ELEMENT);
            step.a = add_conversion(compiler, LEVEL_ELEMENT, integers, BK_I64, lane = BK_F64);
        } else {
            step.a = step.one_row ? value->subtotal : columns_span(compiler, position);
        }
        const Reductions *loops = lane_of(compiler, lane)->reductions;
        step.accumulate = (program->access.across ? loops->across : loops->down)[reduced->kind];
        add_step(compiler, LEVEL_ELEMENT, step);
    }
}

static void add_store(Compiler *compiler, int operand, uint16_t from) {
    const Move move = mover_of(compiler->program->set, dtype_size(compiler->map.operands[operand].dtype));
    note_read(compiler, LEVEL_ELEMENT, operand);
    add_step(compiler, LEVEL_ELEMENT, (Step){.kind = STEP_STORE, .to = (uint16_t)operand, .a = from, .move = move});
}

static void add_stores(Compiler *compiler) {
    const Map *map = &compiler->map;
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        if (output->reduce || compiler->stored[i])
            continue;
        const Value *value = &compiler->values[output->value];
        const DType lane = map->code[output->value].lane;
        if (output->dtype == lane) {
            add_store(compiler, i, value->home);
        } else {
            const uint16_t dense = dense_span(compiler, output->value, value->level);
            add_store(compiler, i, add_conversion(compiler, value->level, dense, lane, output->dtype));
        }
    }
}

// The input that the map only copies, bit for bit, or -1.
static int copied_input(const Map *map) {
    const Operand *output = &map->operands[map->input_count];
    const Instruction *load = &map->code[output->value];
    if (map->length != 1 || map->output_count != 1 || output->reduce || load->code != CODE_LOAD)
        return -1;
    const Operand *input = &map->operands[load->a];
    const bool keeps_bits = input->dtype == output->dtype && dtype_lane(input->dtype) == load->lane;
    return input->kind == OPERAND_MEMORY && keeps_bits ? load->a : -1;
}

static void compile(Compiler *compiler, bool generates) {
    Program *program = compiler->program;
    analyse_values(compiler, generates);
    const int copied = copied_input(&compiler->map);
    if (copied >= 0 && program->access.levels[copied] != LEVEL_COLUMN) { // folded rows need a table
        add_store(compiler, compiler->map.input_count, (uint16_t)copied);
    } else {
        for (int stage = 0; stage <= compiler->last_stage; stage++) {
            (stage % 2 ? add_generated : add_loops)(compiler, stage);
            add_reductions(compiler, stage);
        }
        add_stores(compiler);
    }
    program->is_one_pass = !program->steps[LEVEL_ROW].count && program->steps[LEVEL_ELEMENT].count == 1 &&
                           program->steps[LEVEL_ELEMENT].items->kind == STEP_GENERATED;
    for (int span = 0; span < program->span_count; span++)
        if (compiler->lives[span].is_used_in_blocks && !(compiler->lives[span].level & LEVEL_ROW))
            program->block_spans[program->block_span_count++] = (uint16_t)span;
    plan_scratch(compiler);
}

// Leaves `*made` null if machine code was asked for and cannot be had.
static bk_error *try_program(const Map *map, const AccessPattern *access, const InstructionSet *set, bool generates,
                             Program **made) {
    Program *program = calloc(1, sizeof *program);
    if (!program)
        return out_of_memory();
    *program = (Program){.set = set, .access = *access, .input_count = map->input_count};
    program->span_count = program->operand_count = map_operand_count(map);
    Compiler compiler = {.program = program, .map = *map};
    compile(&compiler, generates);

    const Text *code = &compiler.machine_code;
    const bool out_of_room = compiler.out_of_memory || code->failed;
    bool usable = !out_of_room && !compiler.is_too_large;
    if (usable && code->length) {
        program->machine_code_bytes = code->length;
        usable = (program->machine_code = pages_map_code(code->chars, code->length));
    }
    text_free(&compiler.machine_code);
    if (usable)
        *made = program;
    else
        program_free(program);
    return out_of_room ? out_of_memory() : NULL;
}

bk_error *program_new(const Map *map, const AccessPattern *access, const InstructionSet *set, Program **program) {
    *program = NULL;
    if (access->generate && set->generated_bytes)
        TRY(try_program(map, access, set, true, program));
    return *program ? NULL : try_program(map, access, set, false, program);
}

void program_free(Program *program) {
    if (!program)
        return;
    for (Level level = 0; level < LEVEL_COUNT; level++)
        free(program->steps[level].items);
    if (program->machine_code)
        pages_unmap(program->machine_code, program->machine_code_bytes);
    free(program);
}
