#include "backends/cpu/kernels/fusion.h"

#include "backends/cpu/map/kernel.h"
#include "backends/cpu/map/simple.h"

enum { WHOLE, REST, PART_COUNT };

// A program, and where its uniform values, channel tables and spans are kept in the workspace.
typedef struct {
    Program *program;
    size_t uniforms_at, tables_at, spans_at;
} Part;

// A term of a Simple that needs no arithmetic.
typedef struct {
    int input; // or ABSENT for the constant
    real constant;
} PlainTerm;

struct Fusion {
    int first_arg, input_count, operand_count;
    bool is_epilogue, is_simple, reduces_channels;
    bool stores_elsewhere; // an epilogue's output 0 is the view, and not the tile
    bool only_converts;    // there is no offer, so both operands' Arg is the view's
    bool is_narrow;        // the job is, whose products flush subnormals anyway
    bool feeds_products;
    DType picked_type; // that an epilogue's tiles need no rounding to
    int64_t tile_size, spread_stride;
    uint8_t kinds[MAP_MAX_OPERANDS];
    Span steps[MAP_MAX_OPERANDS];
    int streams[MAX_OFFER_STREAMS], stream_count;
    int64_t channels, fold, slots;
    int64_t width; // of the tables and the tallies: room for the folded channels
    Part parts[PART_COUNT];
    int planes;    // of the tallies
    Kernel *terms; // computes the arrays of a Simple, unless all are plain
    PlainTerm plain_terms[TERM_COUNT];
    int8_t term_outputs[TERM_COUNT], source, residual;
    size_t terms_at, tallies_at, bytes;
};

// Those that have a program.
#define FOR_PARTS(part, fusion)                                                                                        \
    for (__typeof__(&(fusion)->parts[0]) part = (fusion)->parts; (part) < (fusion)->parts + PART_COUNT; (part)++)      \
        if ((part)->program)

typedef struct {
    FusionRun base;
    const Fusion *fusion;
} Running;

static void describe_operands(const Map *map, Fusion *fusion, AccessPattern *access) {
    memset(access, 0, sizeof *access);
    access->generate = access->in_tiles = true;
    access->flushes_subnormals = fusion->is_narrow;
    access->first_came_from = (uint8_t)fusion->picked_type;
    access->feeds_products = fusion->feeds_products;
    bool folds = true;
    for (int i = 0; i < fusion->operand_count; i++) {
        const Operand *operand = &map->operands[i];
        const bool is_tile = i == map->input_count || (i == 0 && fusion->is_epilogue);
        const bool has_strides = operand->kind != OPERAND_SCALAR;
        const int64_t row_stride = has_strides && map->shape[0] > 1 ? operand->strides[0] : 0;
        const int64_t down = !is_tile                     ? row_stride
                             : i && fusion->spread_stride ? fusion->spread_stride
                                                          : fusion->channels;
        // A lone channel's stride means nothing, so it is set to let the rows fold.
        const int64_t along = is_tile ? 1 : fusion->channels == 1 ? down : has_strides ? operand->strides[1] : 0;
        fusion->kinds[i] = operand->kind;
        fusion->steps[i] = operand_span(operand, down, along);
        fusion->reduces_channels |= operand->reduce && along == 0;
        access->levels[i] = (down ? LEVEL_ROW : 0) | (along ? LEVEL_COLUMN : 0);
        access->dense_columns[i] = along == 1;
        const bool streams = operand->kind == OPERAND_MEMORY && along == 1 && down == fusion->channels;
        if (streams && (!is_tile || (i && fusion->stores_elsewhere)) && fusion->stream_count < MAX_OFFER_STREAMS)
            fusion->streams[fusion->stream_count++] = i;
        folds &= down == 0 || down == along * fusion->channels;
    }
    fusion->fold = folds;
}

static bool find_plain_terms(const SimpleForm *form, PlainTerm *plain) {
    for (int term = 0; term < TERM_COUNT; term++) {
        if (form->outputs[term] == ABSENT)
            continue;
        const Instruction *value = &form->terms.code[form->terms.operands[form->outputs[term]].value];
        plain[term] = (PlainTerm){value->code == CODE_LOAD ? value->a : ABSENT, (real)value->constant};
        const Operand *input = value->code == CODE_LOAD ? &form->terms.operands[value->a] : NULL;
        if (input ? input->kind != OPERAND_MEMORY || input->dtype != REAL_DTYPE : value->code != CODE_CONSTANT)
            return false;
    }
    return true;
}

static bk_error *make_parts(const Map *map, bool may_be_simple, Fusion *fusion) {
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    AccessPattern access;
    describe_operands(map, fusion, &access);
    SimpleForm form;
    fusion->is_simple = may_be_simple && find_simple_form(map, &access, fusion->is_epilogue, &form);
    memcpy(fusion->term_outputs, form.outputs, fusion->is_simple ? sizeof form.outputs : 0);
    // Microkernels scale only integer sums.
    if (fusion->is_simple && fusion->stores_elsewhere && map->operands[0].dtype != BK_I32)
        fusion->is_simple = !fusion_scales(fusion);
    if (fusion->is_simple && fusion->spread_stride) // they step through a residual as through their result
        fusion->is_simple = form.residual == ABSENT;
    if (fusion->is_simple) {
        fusion->source = form.source;
        fusion->residual = form.residual;
        if (!find_plain_terms(&form, fusion->plain_terms))
            TRY(prepare_maps(&(Job){.kind = JOB_MAP, .modes.threads = 1, .map_count = 1, .maps = &form.terms},
                             &fusion->terms));
        if (form.has_rest)
            TRY(program_new(&form.rest, &access, set, &fusion->parts[REST].program));
        // Nearly all kernels apply these in registers, so a program would only slow each launch down.
        const bool is_plain = fusion->is_epilogue && !form.has_rest && !fusion_scales(fusion);
        if (fusion->stores_elsewhere || (is_plain && fusion->channels >= 2 * (int64_t)LANES))
            return NULL;
    }
    return program_new(map, &access, set, &fusion->parts[WHOLE].program);
}

// Either part has the reductions, with the same tallies.
static const Part *reducing_part(const Fusion *fusion) {
    return &fusion->parts[fusion->parts[WHOLE].program ? WHOLE : REST];
}

static int64_t term_length(const Fusion *fusion) { return round_up(fusion->channels + SIMPLE_PADDING, WIDEST_VECTOR); }

static void lay_out_workspace(const Map *map, Fusion *fusion) {
    const Program *reducing = reducing_part(fusion)->program;
    fusion->planes = reducing ? reducing->planes : 0;
    int64_t widest = INT64_MAX;
    FOR_PARTS(part, fusion)
    widest = MIN(widest, part->program->max_columns);
    fusion->fold = fusion->fold ? best_fold(map->shape[0], fusion->channels, widest) : 1;
    fusion->width = round_up(fusion->channels * fusion->fold, WIDEST_VECTOR);

    reserve_bytes(&fusion->bytes, sizeof(Running));
    FOR_PARTS(part, fusion) {
        const int *slots = part->program->slots, *sizes = part->program->slot_size;
        part->uniforms_at = reserve_bytes(&fusion->bytes, (size_t)slots[LEVEL_UNIFORM] * (size_t)sizes[LEVEL_UNIFORM]);
        part->tables_at =
            reserve_bytes(&fusion->bytes, (size_t)(fusion->width * slots[LEVEL_COLUMN] * sizes[LEVEL_COLUMN]));
        part->spans_at = reserve_bytes(&fusion->bytes, (size_t)part->program->span_count * sizeof(Span));
    }
    fusion->terms_at =
        reserve_bytes(&fusion->bytes, fusion->is_simple ? TERM_COUNT * (size_t)term_length(fusion) * sizeof(real) : 0);
    const int64_t cells = fusion->slots * fusion->planes * fusion->width;
    fusion->tallies_at = reserve_bytes(&fusion->bytes, (size_t)cells * sizeof(Cell));
}

bk_error *fusion_new(const Job *job, int offer, int64_t slots, Fusion **fusion) {
    const DType tile_type = is_converted(job, offer) || offer_of(job, offer) ? REAL_DTYPE : 0;
    *fusion = NULL;
    return tile_type ? fusion_new_typed(job, offer, slots, tile_type, false, fusion) : NULL;
}

bk_error *fusion_new_typed(const Job *job, int offer, int64_t slots, DType tile_type, bool stores_narrow,
                           Fusion **fusion) {
    const View *view = view_of_offer(job, offer);
    const Map *offered = offer_of(job, offer);
    *fusion = NULL;
    if (!offered && view->dtype == tile_type)
        return NULL;
    const Map adapted = offer_for_tiles(job, offer, tile_type), *map = &adapted;
    const bool may_be_simple =
        (view->dtype == REAL_DTYPE && tile_type == REAL_DTYPE) || (stores_narrow && view->dtype == job->views[0].dtype);
    Fusion *made = malloc(sizeof *made);
    if (!made)
        return out_of_memory();
    *made = (Fusion){.first_arg = offered ? job_offer_args(job, offer) : (int)(view - job->views),
                     .input_count = map->input_count,
                     .operand_count = map_operand_count(map),
                     .is_epilogue = offer == EPILOGUE,
                     .stores_elsewhere = offer == EPILOGUE && view->dtype != tile_type,
                     .only_converts = !offered,
                     .is_narrow = has_narrow_inputs(job),
                     .feeds_products = offer != EPILOGUE && job_record(job)->is_convolution && tile_type == BK_F32,
                     .picked_type = offer == EPILOGUE ? picked_type(job) : 0,
                     .tile_size = dtype_size(tile_type),
                     .spread_stride = offer == EPILOGUE ? spread_stride(job) : 0,
                     .channels = map->shape[1],
                     .slots = MAX(slots, 1)};
    bk_error *error = make_parts(map, may_be_simple, made);
    if (error) {
        fusion_free(made);
        return error;
    }
    lay_out_workspace(map, made);
    *fusion = made;
    return NULL;
}

void fusion_free(Fusion *fusion) {
    if (!fusion)
        return;
    for (int part = 0; part < PART_COUNT; part++)
        program_free(fusion->parts[part].program);
    release(fusion->terms);
    free(fusion);
}

size_t fusion_workspace_bytes(const Fusion *fusion) { return fusion ? fusion->bytes : 0; }
bool fusion_is_simple(const Fusion *fusion) { return fusion && fusion->is_simple; }

bool fusion_scales(const Fusion *fusion) {
    return fusion->term_outputs[TERM_SHIFT] != ABSENT || fusion->term_outputs[TERM_SCALE] != ABSENT;
}

bool fusion_is_affine(const Fusion *fusion) {
    return fusion_is_simple(fusion) && fusion->residual == ABSENT && fusion->term_outputs[TERM_SHIFT] == ABSENT &&
           fusion->term_outputs[TERM_SLOPE] == ABSENT;
}

bool fusion_is_activation(const Fusion *fusion) {
    return fusion_is_simple(fusion) && fusion->residual == ABSENT && !fusion_scales(fusion);
}

static Tally tally_of_slot(const Running *running, int64_t slot) {
    const Fusion *fusion = running->fusion;
    Cell *first = (Cell *)((char *)running + fusion->tallies_at);
    return (Tally){first + slot * fusion->planes * fusion->width, fusion->width};
}

static void hoist(const Fusion *fusion, const Part *part, const Arg *args, char *workspace) {
    const size_t span_bytes = (size_t)part->program->span_count * sizeof(Span);
    Frame frame;
    frame_start(&frame, part->program, 1);
    frame.areas[LEVEL_UNIFORM] = workspace + part->uniforms_at;
    frame.areas[LEVEL_COLUMN] = workspace + part->tables_at;
    frame.slot_bytes[LEVEL_COLUMN] = fusion->width * part->program->slot_size[LEVEL_COLUMN];
    memset(frame.spans, 0, span_bytes);
    for (int i = 0; i < fusion->operand_count; i++) {
        frame.spans[i] = fusion->steps[i];
        frame.spans[i].index = operand_origin(fusion->kinds[i], &args[i]);
    }
    run_level(&frame, LEVEL_UNIFORM, 1, 1);
    run_level(&frame, LEVEL_COLUMN, fusion->fold, fusion->channels);
    memcpy(workspace + part->spans_at, frame.spans, span_bytes);
}

static void fill_plain_term(const Fusion *fusion, const PlainTerm *term, const Arg *args, real *to, int64_t count) {
    const real *from = term->input == ABSENT ? &term->constant : args[term->input].pointer;
    if (term->input != ABSENT && fusion->steps[term->input].column_step) {
        memcpy(to, from, (size_t)count * sizeof(real));
        return;
    }
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_splat(*from));
}

static Simple make_simple(const Fusion *fusion, const Arg *args, char *workspace) {
    real *terms[TERM_COUNT] = {0};
    Arg own[MAP_MAX_OPERANDS];
    for (int term = 0; term < TERM_COUNT; term++) {
        if (fusion->term_outputs[term] == ABSENT)
            continue;
        own[fusion->term_outputs[term]].pointer = terms[term] =
            (real *)(workspace + fusion->terms_at) + term * term_length(fusion);
        for (int i = 0; i < SIMPLE_PADDING; i += LANES)
            vec_store(terms[term] + fusion->channels + i, (vec){0});
        if (!fusion->terms)
            fill_plain_term(fusion, &fusion->plain_terms[term], args, terms[term],
                            term < TERM_LOW ? fusion->channels : 1);
    }
    if (fusion->terms) {
        memcpy(own, args, (size_t)fusion->input_count * sizeof *args);
        release(fusion->terms->run(fusion->terms, &(Launch){.args = own})); // an offer has no check that could fail
    }
    return (Simple){.shift = terms[TERM_SHIFT],
                    .scale = terms[TERM_SCALE],
                    .bias = terms[TERM_BIAS],
                    .residual = fusion->residual == ABSENT ? NULL : args[fusion->residual].pointer,
                    .slope = terms[TERM_SLOPE],
                    .clips = terms[TERM_LOW] != NULL,
                    .low = terms[TERM_LOW] ? *terms[TERM_LOW] : 0,
                    .high = terms[TERM_HIGH] ? *terms[TERM_HIGH] : 0,
                    .source = fusion->is_epilogue ? NULL : args[fusion->source].pointer,
                    .channels = fusion->channels};
}

const FusionRun *fusion_begin(const Fusion *fusion, const Arg *args, void *workspace) {
    if (!fusion)
        return NULL;
    const Arg both[] = {args[fusion->first_arg], args[fusion->first_arg]};
    args = fusion->only_converts ? both : args + fusion->first_arg;
    Running *running = workspace;
    *running =
        (Running){{.has_rest = fusion->parts[REST].program != NULL, .stream_count = fusion->stream_count}, fusion};
    for (int i = 0; i < fusion->stream_count; i++)
        running->base.streams[i] =
            (OfferStream){args[fusion->streams[i]].pointer, fusion->steps[fusion->streams[i]].column_step};
    if (fusion->is_simple)
        running->base.simple = make_simple(fusion, args, workspace);
    FOR_PARTS(part, fusion)
    hoist(fusion, part, args, workspace);
    const Program *program = reducing_part(fusion)->program;
    for (int64_t slot = 0; fusion->planes && slot < fusion->slots; slot++)
        tally_clear(program, tally_of_slot(running, slot), fusion->width);
    return &running->base;
}

static void run_part(const Running *running, const Part *part, const Tile *tile) {
    const Fusion *fusion = running->fusion;
    const int64_t row_step = MAX(tile->row_step, 1);
    const bool is_dense = tile->channels == fusion->channels && tile->stride == fusion->channels && row_step == 1;
    const int64_t fold = is_dense && tile->rows >= fusion->fold ? fusion->fold : 1;
    const int64_t size =
        part == &fusion->parts[REST] ? fusion->steps[fusion->input_count].column_step : fusion->tile_size;
    const Span data = {{(char *)tile->data}, tile->stride * size, size}, own = {0};
    run_tile(part->program, (const Span *)((const char *)running + part->spans_at),
             &(MapTile){tile->row, tile->rows, row_step, tile->channel, tile->channels, fold,
                        .source = fusion->is_epilogue ? data : own, .target = fusion->stores_elsewhere ? own : data,
                        .tally = tally_of_slot(running, tile->slot)});
}

static void apply_simple(const Simple simple, const Tile tile) {
    for (int64_t i = 0; i < tile.rows; i++) {
        real *data = tile.data + i * tile.stride;
        const int64_t row = tile.row + i * MAX(tile.row_step, 1);
        int64_t j = 0;
        for (; j + LANES <= tile.channels; j += LANES)
            vec_store(data + j, simple_apply(&simple, vec_load(data + j), row, tile.channel + j, LANES));
        const int rest = (int)(tile.channels - j);
        if (rest)
            vec_store_first(data + j,
                            simple_apply(&simple, vec_load_first(data + j, rest), row, tile.channel + j, rest), rest);
    }
}

void fusion_tile(const FusionRun *run, const Tile *tile) {
    const Running *running = (const Running *)run;
    if (run && running->fusion->parts[WHOLE].program)
        run_part(running, &running->fusion->parts[WHOLE], tile);
    else if (run)
        apply_simple(run->simple, *tile);
}

void fusion_rest(const FusionRun *run, const Tile *tile) {
    const Running *running = (const Running *)run;
    if (run && run->has_rest)
        run_part(running, &running->fusion->parts[REST], tile);
}

void fusion_end(const FusionRun *run) {
    const Running *running = (const Running *)run;
    if (!run || !running->fusion->planes)
        return;
    const Fusion *fusion = running->fusion;
    const Part *whole = reducing_part(fusion);
    const Tally total = tally_of_slot(running, 0);
    const int64_t cells = fusion->channels * fusion->fold, results = fusion->reduces_channels ? 1 : fusion->channels;
    for (int64_t slot = 1; slot < fusion->slots; slot++)
        tally_merge(whole->program, total, tally_of_slot(running, slot), cells);
    tally_unfold(whole->program, total, cells, results);
    tally_store(whole->program, total, results, (const Span *)((const char *)running + whole->spans_at));
}
