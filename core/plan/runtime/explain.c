// Telling what a plan runs, and how well.
#include "base/platform.h"
#include "core/plan/runtime/runner.h"

static void describe_map(const BoundMap *bound, Text *text) {
    static const char *const reductions[] = {"", "sum", "max", "min", "mean", "variance"};
    const Map *map = &bound->map;
    const size_t start = text->length;
    int shown = 0;
    for (int i = 0; i < map->length; i++)
        if (map->code[i].code > CODE_CAST && shown++ < 14)
            text_add(text, "%s%s", shown > 1 ? " " : "",
                     map->code[i].code == CODE_ROW ? reductions[map->code[i].b] : code_name(map->code[i].code));
    if (shown > 14)
        text_add(text, " ...");
    for (int i = map->input_count; i < map_operand_count(map); i++)
        if (map->operands[i].reduce)
            text_add(text, "%s%s", text->length > start ? " " : "", reductions[map->operands[i].reduce]);
    if (text->length == start)
        text_add(text, "copy");
}

// `first` passes over an epilogue's raw result.
static double moved_bytes(const BoundMap *bound, int first) {
    int64_t bytes = 0;
    for (int i = first; bound && i < map_operand_count(&bound->map); i++)
        bytes += operand_bytes(bound, i);
    return (double)bytes;
}

void describe_step(const Step *step, Action *action, Text *text) {
    const Job *job = &step->job;
    action->modes = job->modes;
    action->dtype = job->view_count ? job->views[0].dtype : BK_F32;
    action->flops += job_flops(job);
    action->bytes +=
        moved_bytes(step->prologues[0], 0) + moved_bytes(step->prologues[1], 0) + moved_bytes(step->epilogue, 1);
    text_add(text, "%s", step->external ? "external" : job_record(job)->name);
    for (int i = 0; i < job->view_count; i++) {
        const View *view = &job->views[i];
        if (step->uses[i].value >= 0 && !(step->epilogue && i == step->read_count))
            action->bytes += (double)shape_product(view->shape, view->rank) * dtype_size(view->dtype);
        if (i <= step->read_count && view->dtype && !job_takes_number(job, i))
            text_add(text, "%s %s", i == step->read_count ? " ->" : "", SHAPE_TEXT(view));
    }
    for (int i = 0; i < step->map_count; i++)
        action->bytes += moved_bytes(&step->maps[i], 0);
    if (step->map_count > 1)
        text_add(text, " of %d tensors", step->map_count);
    else if (step->map_count)
        text_add(text, " %s", SHAPE_TEXT(&step->maps->map));
    if (job->kind == JOB_ROW_MAP && job->rotations.count)
        text_add(text, ", rolled");
    const BoundMap *maps[] = {step->maps, step->prologues[0], step->prologues[1], step->epilogue};
    for (int i = 0; i < COUNT_OF(maps); i++) {
        if (!maps[i])
            continue;
        text_add(text, "%s", i == 0 ? ": " : i == 3 ? "; then " : "; first ");
        describe_map(maps[i], text);
    }
}

static bk_error *zeroed_buffer(Device *device, size_t bytes, Buffer **buffer) {
    enum { CHUNK = 16 << 20 };
    TRY(buffer_new(device, bytes, (Layout){0}, false, buffer));
    void *zeros = calloc(1, CHUNK);
    bk_error *error = zeros ? NULL : out_of_memory();
    for (size_t at = 0; at < bytes && !error; at += CHUNK)
        error = device->backend->upload(device, (char *)(*buffer)->data + at, zeros, MIN(bytes - at, (size_t)CHUNK));
    free(zeros);
    return error;
}

static bk_error *time_action(Runner *runner, int number) {
    enum { REPEATS = 8 };
    static const int previous[REPEATS] = {0, 0, 1, 2, 3, 4, 5, 6};
    Action *action = &runner->executable->actions.items[number];
    const Backend *backend = action->device->backend;
    GraphStep steps[REPEATS];
    for (int i = 0; i < REPEATS; i++)
        steps[i] = (GraphStep){action->kernel, runner->launches[number].launch, action->use_count, &previous[i], i > 0};
    Graph *graph = NULL;
    TRY(backend->graph_new(action->device, steps, REPEATS, &graph));
    bk_error *error = NULL;
    for (int launches = 1; launches <= 4 && !error; launches *= 4) { // the first round warms up
        const double start = seconds_now();
        for (int i = 0; i < launches && !error; i++)
            error = backend->graph_launch(graph, steps, NULL, 0);
        error = error ? error : backend->synchronize(action->device);
        if (error && error->code == BK_ERROR_INDEX) { // zeros need not be valid indices
            release(error);
            error = NULL;
        }
        action->best_seconds = (seconds_now() - start) / (launches * REPEATS);
    }
    backend->graph_free(graph);
    return error;
}

// A graph shows no times for its parts, so each is run alone, on scratch memory so that no tensor changes.
static bk_error *time_on_scratch(Executable *executable, int number_count) {
    enum { ALIGNMENT = 256 };
    TRY(executable->device->backend->synchronize(executable->device)); // an earlier call's fault must not be lost
    const Value *values = executable->values.items;
    size_t total = executable->arena_bytes + ALIGNMENT;
    for (int i = 0; i < executable->values.count; i++)
        total += values[i].role == ROLE_TEMPORARY ? 0 : (size_t)round_up((int64_t)values[i].bytes, ALIGNMENT);
    Scope scope;
    scope_open(&scope, NULL);
    Runner *runner = scope_own(&scope, runner_new(&scope, executable));
    const Arg *numbers = scope_allocate(&scope, (size_t)number_count, sizeof *numbers);
    Buffer *scratch = NULL;
    if (numbers)
        scope_check(&scope, zeroed_buffer(executable->device, total, &scratch));
    total = executable->arena_bytes;
    for (int i = 0; i < executable->values.count && !scope.error; i++) {
        const bool in_arena = values[i].role == ROLE_TEMPORARY;
        runner->locations[i].address = (char *)scratch->data + (in_arena ? 0 : total) + values[i].offset;
        total += in_arena ? 0 : (size_t)round_up((int64_t)values[i].bytes, ALIGNMENT);
    }
    for (int i = 0; i < executable->actions.count && !scope.error; i++) {
        if (!executable->actions.items[i].recordable || executable->actions.items[i].external)
            continue;
        runner_bind(runner, i, numbers);
        scope_check(&scope, time_action(runner, i));
    }
    release(scratch);
    return scope_close(&scope);
}

// The share of the time that the machine's limit, in arithmetic or in memory, accounts for.
static void add_row(const Action *action, const Peaks *peaks, Text *text) {
    const double computing = peaks->flops_per_second > 0 ? action->flops / peaks->flops_per_second : 0;
    const double moving = peaks->bytes_per_second > 0 ? action->bytes / peaks->bytes_per_second : 0;
    text_add(text, "%9.1f ", 1e6 * action->best_seconds);
    if (action->best_seconds > 0 && computing + moving > 0)
        text_add(text, "%5.0f%% %-6s", 100 * MAX(computing, moving) / action->best_seconds,
                 computing > moving ? "flops" : "memory");
    else
        text_add(text, "%13s", "");
    text_add(text, " %8.2f  %-16s %-30s %s\n", action->bytes / 1e6, action->origin, action->kernel->algorithm,
             action->text);
}

bk_error *executable_explain(Executable *executable, int number_count, Text *text) {
    static const char *const titles[] = {"when weights change", "each call"};
    Device *device = executable->device;
    if (!device)
        return NULL;
    if (device->backend->records_graphs)
        TRY(time_on_scratch(executable, number_count));
    const Action *heaviest = NULL;
    for (int i = 0; i < executable->actions.count; i++)
        if (!heaviest || executable->actions.items[i].flops > heaviest->flops)
            heaviest = &executable->actions.items[i];
    Peaks peaks = {0};
    if (heaviest && device->backend->measure_peaks)
        TRY(device->backend->measure_peaks(device, heaviest->dtype, &heaviest->modes, &peaks));
    size_t derived = 0;
    for (int i = 0; i < executable->values.count; i++) {
        const Value *value = &executable->values.items[i];
        derived += value->role == ROLE_DERIVED && !value->transient ? value->bytes : 0;
    }
    text_add(text, "%s: peak %.0f GFLOP/s and %.0f GB/s; arena %.1f MB, derived weights %.1f MB\n", device->name,
             peaks.flops_per_second / 1e9, peaks.bytes_per_second / 1e9, (double)executable->arena_bytes / 1e6,
             (double)derived / 1e6);
    const int starts[] = {0, executable->hoisted_count, executable->actions.count};
    for (int part = 0; part < COUNT_OF(titles); part++) {
        const int first = starts[part], count = starts[part + 1] - first;
        double seconds = 0;
        for (int i = first; i < first + count; i++)
            seconds += executable->actions.items[i].best_seconds;
        if (count)
            text_add(text, "%s: %d kernels, %.3f ms\n%9s %-13s %8s  %-16s %-30s %s\n", titles[part], count,
                     1e3 * seconds, "us", "  of peak", "MB", "op", "algorithm", "kernel");
        for (int i = first; i < first + count; i++)
            add_row(&executable->actions.items[i], &peaks, text);
    }
    return NULL;
}
