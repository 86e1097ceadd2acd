// From a log to the IR, and on to an executable.
#include "base/hash.h"
#include "base/table.h"
#include "core/plan/passes/passes.h"
#include "core/plan/schedule/executable.h"

// Passes gain from knowing which numbers are equal, such as a norm's epsilon in both directions. The first run's
// numbers are grouped by value, and groups split when a later run tells their members apart.
static void group_numbers(Scope *scope, const Log *log, const Arg *numbers, const int *earlier, int *first_equal) {
    Table groups = {0};
    LogReader reader = {log};
    while (!scope->error && log_read_call(&reader))
        for (const Use *use = reader.uses.items; use < reader.uses.items + reader.header.use_count; use++) {
            if (!use->number)
                continue;
            const int number = (int)use->arg.integer;
            const int64_t facts[] = {use->number, numbers[number].integer, earlier ? earlier[number] : 0};
            const Arg key = {.integer = (int64_t)(hash_bytes(facts, sizeof facts, 0) | 1)};
            const int first = table_find(&groups, key.pointer);
            first_equal[number] = first < 0 ? number : first;
            scope_check_memory(scope, table_put(&groups, key.pointer, first_equal[number]));
        }
    scope_check_memory(scope, !reader.failed);
    log_reader_free(&reader);
    table_free(&groups);
}

static void add_steps(Ir *ir, const LogReader *call) {
    const CallHeader *header = &call->header;
    if (!ir->device || (ir->device->backend->host_memory && !header->device->backend->host_memory))
        ir->device = header->device;
    Step step = {true, .device = header->device, .origin = header->origin, .job = call->job};
    step.job.maps = NULL;
    step.job.map_count = 0;

    // The maps of one job become steps of their own, and are gathered again once each has been fused.
    const int count = map_operand_count(call->job.maps);
    for (int i = 0; i < call->job.map_count && (step.maps = ir_copy_map(ir, &(BoundMap){call->job.maps[i]})); i++) {
        step.map_count = 1;
        memcpy(step.maps->uses, call->uses.items + (ptrdiff_t)i * count, (size_t)count * sizeof(Use));
        ir_add_step(ir, step);
    }
    if (call->job.map_count)
        return;
    if (!(step.uses = calloc((size_t)header->use_count + 1, sizeof(Use)))) {
        ir_check(ir, out_of_memory());
        return;
    }
    memcpy(step.uses, call->uses.items, (size_t)header->use_count * sizeof(Use));
    step.use_count = header->use_count;
    step.read_count = header->read_count;
    step.external = retain(call->external);
    step.recordable = header->recordable;
    ir_add_step(ir, step);
    ir_add_step(ir, (Step){0});
}

static void fill_ir(Ir *ir, const Log *log, const int *first_equal, const bool *varies) {
    for (int i = 0; i < log->values.count; i++) {
        Value value = log->values.items[i];
        value.invariant &= !varies[i];
        value.resident &= !varies[i];
        ir_add_value(ir, value);
    }
    LogReader reader = {log};
    while (!ir->error && log_read_call(&reader)) {
        for (Use *use = reader.uses.items; use < reader.uses.items + reader.header.use_count; use++) {
            if (use->number)
                use->arg.integer = first_equal[use->arg.integer];
            if (use->number && varies[log->values.count + use->arg.integer])
                use->number = VARYING_NUMBER;
        }
        add_steps(ir, &reader);
    }
    if (reader.failed)
        ir_check(ir, out_of_memory());
    log_reader_free(&reader);
}

static void mark_watched(const Executable *executable, const Log *log, const Use *use, bool *watched) {
    if (use->number)
        watched[log->values.count + use->arg.integer] = true;
    else if (use->value >= 0 && executable->values.items[use->value].role == ROLE_SLOT)
        watched[use->value] = true;
}

static void list_watched(Scope *scope, Executable *executable, const Log *log, int input_count) {
    bool *watched = scope_allocate(scope, (size_t)input_count, sizeof *watched);
    for (int i = 0; watched && i < executable->actions.count; i++) {
        const Action *action = &executable->actions.items[i];
        const ActionUse *uses = executable->uses.items + action->first_use;
        for (int j = 0; i < executable->hoisted_count && j < action->use_count; j++)
            mark_watched(executable, log, &uses[j].use, watched);
        for (int j = 0; j < action->weight_count; j++)
            mark_watched(executable, log, &uses[action->weights[j]].use, watched);
    }
    for (int i = 0; watched && i < input_count; i++)
        if (watched[i] || executable->assumptions.varies[i])
            scope_check_memory(scope, ARRAY_PUSH(&executable->watched, i));
}

Executable *executable_from_log(Scope *scope, const Log *log, const Arg *numbers, const Assumptions *assumptions) {
    const int input_count = log->values.count + log->number_count;
    Assumptions own = *assumptions;
    own.varies = calloc((size_t)input_count + 1, sizeof *own.varies);
    own.first_equal = calloc((size_t)log->number_count + 1, sizeof *own.first_equal);
    Executable *executable = NULL;
    if (scope_check_memory(scope, own.varies && own.first_equal) && own.varies && own.first_equal) {
        if (assumptions->varies)
            memcpy(own.varies, assumptions->varies, (size_t)input_count * sizeof *own.varies);
        group_numbers(scope, log, numbers, assumptions->first_equal, own.first_equal);
        Ir ir = {.error = retain(scope->error),
                 .avoids_folding = own.avoids_folding,
                 .serves_any_size = own.serves_any_size};
        fill_ir(&ir, log, own.first_equal, own.varies);
        optimise_ir(&ir);
        executable = executable_build(scope, &ir);
        ir_free(&ir);
    }
    if (!executable) {
        free(own.varies);
        free(own.first_equal);
        return NULL;
    }
    executable->assumptions = own;
    list_watched(scope, executable, log, input_count);
    return scope->error ? NULL : executable;
}
