#include "backends/cpu/map/kernel.h"

#include "backends/common/scalar.h"
#include "backends/cpu/map/layout.h"
#include "backends/cpu/map/rewrites.h"

// Work is counted in plain operations on one element.
enum { LEAST_TASK_WORK = 32 << 10 };

typedef struct {
    Kernel base;
    int threads, operand_count, map_count;
    uint8_t kinds[MAP_MAX_OPERANDS];
    int64_t tasks;
    ARRAY(Program *) programs; // maps with the same AccessPattern share one
    Layout layouts[];
} MapKernel;

typedef struct {
    const MapKernel *kernel;
    const Launch *launch;
    atomic_flag fault_lock;
    int64_t faulty_task, bad_index, index_limit; // of the first task with a fault
} Call;

// A position in a layout's loops.
typedef struct {
    const MapKernel *kernel;
    const Layout *layout;
    const Arg *args;
    int64_t at[MAX_RANK + 1];
} Cursor;

static void cursor_seek(Cursor *cursor, int64_t panel) {
    for (int i = cursor->layout->loop_count - 1; i >= 0; i--) {
        const int64_t count = cursor->layout->loops[i].count;
        cursor->at[i] = panel ? panel % count : 0;
        panel = panel ? panel / count : 0;
    }
}

// Gives the levels that are stale after the move.
static int cursor_advance(Cursor *cursor) {
    int i = cursor->layout->loop_count - 1;
    while (++cursor->at[i] == cursor->layout->loops[i].count && i > 0)
        cursor->at[i--] = 0;
    return cursor->layout->loops[i].stale;
}

static int64_t panel_rows(const Cursor *cursor) {
    const Layout *layout = cursor->layout;
    return MIN(layout->panel_rows, layout->rows - cursor->at[layout->row_loop] * layout->panel_rows);
}

static int64_t panel_columns(const Cursor *cursor) {
    const Layout *layout = cursor->layout;
    return MIN(layout->panel_columns, layout->columns - cursor->at[layout->column_loop] * layout->panel_columns);
}

static void find_operands(const Cursor *cursor, Span *spans) {
    const Layout *layout = cursor->layout;
    for (int i = 0; i < cursor->kernel->operand_count; i++) {
        Span span = layout->spans[i];
        span.index = operand_origin(cursor->kernel->kinds[i], &cursor->args[i]);
        for (int loop = 0; loop < layout->loop_count; loop++)
            span.index += (uint64_t)(cursor->at[loop] * layout->loops[loop].steps[i]);
        spans[i] = span;
    }
}

// The cursor is anywhere in the group.
static void store_group(const Cursor *cursor, Tally tally) {
    const Layout *layout = cursor->layout;
    const bool across = layout->program->access.across;
    Span spans[MAP_MAX_OPERANDS];
    find_operands(cursor, spans);
    for (int i = 0; across && i < cursor->kernel->operand_count; i++)
        spans[i].column_step = spans[i].row_step;
    tally_store(layout->program, tally, across ? panel_rows(cursor) : MIN(layout->results, panel_columns(cursor)),
                spans);
}

static Tally tally_of_task(const Layout *layout, const Launch *launch, int64_t task) {
    const int64_t plane = round_up(layout->cells, CACHE_LINE / sizeof(Cell));
    return (Tally){(Cell *)launch->workspace + task * layout->program->planes * plane, plane};
}

static void report_fault(Call *call, const Frame *frame, int64_t task) {
    while (atomic_flag_test_and_set(&call->fault_lock))
        continue;
    if (task < call->faulty_task) {
        call->faulty_task = task;
        call->bad_index = frame->bad_index;
        call->index_limit = frame->index_limit;
    }
    atomic_flag_clear(&call->fault_lock);
}

static void run_panel(Frame *frame, const Cursor *cursor, int stale) {
    const int64_t columns = panel_columns(cursor), fold = cursor->layout->fold;
    find_operands(cursor, frame->spans);
    if (stale & 1 << LEVEL_UNIFORM)
        run_level(frame, LEVEL_UNIFORM, 1, 1);
    if (stale & 1 << LEVEL_COLUMN)
        run_level(frame, LEVEL_COLUMN, fold, columns);
    run_rows(frame, panel_rows(cursor), columns, fold);
}

static int map_of_task(const MapKernel *kernel, int64_t task) {
    int low = 0;
    for (int high = kernel->map_count; high - low > 1;) {
        const int middle = (low + high) / 2;
        *(kernel->layouts[middle].first_task <= task ? &low : &high) = middle;
    }
    return low;
}

static void run_task(void *context, int64_t index, int worker) {
    (void)worker;
    Call *call = context;
    const int map = map_of_task(call->kernel, index);
    const Layout *layout = &call->kernel->layouts[map];
    const Program *program = layout->program;
    const int64_t task = index - layout->first_task;
    Cursor cursor = {call->kernel, layout, call->launch->args + map * call->kernel->operand_count};

    alignas(CACHE_LINE) Cell cells[TALLY_CELLS];
    Tally tally = {cells, layout->cells};
    int64_t first = 0, groups = layout->groups, panels = layout->group_panels;
    if (layout->splits > 1) {
        const int64_t start = part_start(panels, layout->splits, task % layout->splits);
        first = task / layout->splits * panels + start;
        panels = part_start(panels, layout->splits, task % layout->splits + 1) - start;
        groups = 1;
        tally = tally_of_task(layout, call->launch, task);
    } else if (layout->tasks > 1) {
        const int64_t start = part_start(groups, layout->tasks, task);
        first = start * panels;
        groups = part_start(groups, layout->tasks, task + 1) - start;
    }

    Frame frame;
    frame_start(&frame, program, layout->panel_columns * layout->fold);
    cursor_seek(&cursor, first);
    int stale = 1 << LEVEL_UNIFORM | 1 << LEVEL_COLUMN;
    for (; groups > 0; groups--, stale = cursor_advance(&cursor)) {
        if (program->planes)
            tally_clear(program, tally, layout->cells);
        for (int64_t panel = 0; panel < panels; panel++) {
            stale = panel ? cursor_advance(&cursor) : stale;
            frame.tally = tally;
            run_panel(&frame, &cursor, stale);
        }
        if (program->planes)
            tally_unfold(program, tally, layout->cells, layout->results);
        if (program->planes && layout->splits == 1)
            store_group(&cursor, tally);
    }
    if (frame.faulted)
        report_fault(call, &frame, index);
}

static void merge_splits(const MapKernel *kernel, const Launch *launch) {
    const Layout *layout = kernel->layouts;
    Cursor cursor = {kernel, layout, launch->args};
    for (int64_t group = 0; group < layout->groups; group++) {
        const Tally total = tally_of_task(layout, launch, group * layout->splits);
        for (int64_t split = 1; split < layout->splits; split++)
            tally_merge(layout->program, total, tally_of_task(layout, launch, group * layout->splits + split),
                        layout->results);
        cursor_seek(&cursor, group * layout->group_panels);
        store_group(&cursor, total);
    }
}

static bk_error *run(const Kernel *base, const Launch *launch) {
    const MapKernel *kernel = (const MapKernel *)base;
    Call call = {kernel, launch, ATOMIC_FLAG_INIT, INT64_MAX};
    parallel_for(kernel->threads, kernel->tasks, run_task, &call);
    if (kernel->layouts->splits > 1)
        merge_splits(kernel, launch);
    return call.faulty_task == INT64_MAX ? NULL : index_fault(call.bad_index, call.index_limit);
}

static void destroy(void *object) {
    MapKernel *kernel = object;
    for (int i = 0; i < kernel->programs.count; i++)
        program_free(kernel->programs.items[i]);
    free((void *)kernel->programs.items);
    free(kernel);
}

static int64_t work_per_element(const Map *map) {
    static const uint8_t extra[CODE_COUNT] = {
        [CODE_UNIFORM] = 10, [CODE_SQRT] = 3, [CODE_RSQRT] = 6,  [CODE_DIV] = 2,   [CODE_EXP] = 6,
        [CODE_EXPM1] = 8,    [CODE_LOG] = 10, [CODE_LOG1P] = 14, [CODE_TANH] = 10, [CODE_ERF] = 12,
        [CODE_SIGMOID] = 8,  [CODE_SIN] = 40, [CODE_COS] = 40,   [CODE_TAN] = 80,  [CODE_POW] = 80,
        [CODE_ATAN2] = 80,   [CODE_FMOD] = 40};
    int64_t work = map->output_count;
    for (int i = 0; i < map->length; i++)
        work += extra[map->code[i].code] + (map->code[i].code == CODE_LOAD);
    return work;
}

static bk_error *find_program(MapKernel *kernel, const Map *map, const AccessPattern *access, const Program **found) {
    for (int i = 0; i < kernel->programs.count; i++)
        if (memcmp(&(*found = kernel->programs.items[i])->access, access, sizeof *access) == 0)
            return NULL;
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    if (!ARRAY_RESERVE(&kernel->programs, kernel->programs.count + 1))
        return out_of_memory();
    TRY(program_new(map, access, set, &kernel->programs.items[kernel->programs.count]));
    *found = kernel->programs.items[kernel->programs.count++];
    return NULL;
}

static bk_error *lay_out(MapKernel *kernel, const Job *job) {
    int64_t elements = 0;
    for (int i = 0; i < job->map_count; i++)
        elements += shape_product(job->maps[i].shape, job->maps[i].rank);
    const Spread spread =
        spread_work(job->modes.threads, elements, MAX(LEAST_TASK_WORK / work_per_element(job->maps), 1));
    kernel->threads = spread.threads;
    for (int i = 0; i < job->map_count; i++) {
        Layout *layout = &kernel->layouts[i];
        AccessPattern access;
        const Program *program = NULL;
        layout_choose(&job->maps[i], layout, &access);
        access.generate |= job->map_count > 1;
        TRY(find_program(kernel, &job->maps[i], &access, &program));
        layout_cut(&job->maps[i], program, round_up(divide_up(elements, spread.tasks), WIDEST_VECTOR), layout);
        layout->first_task = kernel->tasks;
        kernel->tasks += layout->tasks;
    }
    const Layout *first = kernel->layouts;
    if (first->splits > 1)
        kernel->base.workspace_bytes = (size_t)(first->tasks * first->program->planes *
                                                round_up(first->cells * (int64_t)sizeof(Cell), CACHE_LINE));
    strcpy(kernel->base.algorithm, first->program->machine_code ? "map, generated" : "map");
    return NULL;
}

bk_error *prepare_maps(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    TRY(prepare_rewritten(job, kernel));
    if (*kernel)
        return NULL;
    MapKernel *made = object_new(&kind, sizeof *made + (size_t)job->map_count * sizeof(Layout));
    if (!made)
        return out_of_memory();
    made->base.run = run;
    made->map_count = job->map_count;
    made->operand_count = map_operand_count(job->maps);
    for (int i = 0; i < made->operand_count; i++)
        made->kinds[i] = job->maps->operands[i].kind;
    return deliver(&made->base, lay_out(made, job), kernel);
}
