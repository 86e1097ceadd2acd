// Running a log call by call, for work that is too small or too rare to be worth planning.
#include "core/plan/ir/log.h"

static void find_last_uses(Scope *scope, const Log *log, int *last_uses) {
    LogReader reader = {log};
    while (log_read_call(&reader))
        for (int i = 0; i < reader.header.use_count; i++)
            if (reader.uses.items[i].value >= 0)
                last_uses[reader.uses.items[i].value] = reader.calls_read;
    scope_check_memory(scope, !reader.failed);
    log_reader_free(&reader);
}

static void run_call(Scope *scope, LogReader *call, const Port *ports, const Arg *numbers) {
    const Use *uses = call->uses.items;
    Binding *bindings = scope_allocate(scope, (size_t)call->header.use_count, sizeof *bindings);
    for (int i = 0; i < call->header.use_count && !scope->error; i++) {
        bindings[i].arg = uses[i].number ? numbers[uses[i].arg.integer] : uses[i].arg;
        if (uses[i].value < 0)
            continue;
        const Port *port = &ports[uses[i].value];
        bindings[i] = (Binding){port->buffer, {.integer = port->offset + uses[i].arg.integer}};
        if (port->buffer->pending)
            scope_check(scope, buffer_allocate(port->buffer));
    }
    // A storage's revision already counts the log's writes, so it cannot key what is packed before them.
    const int weights = call->job.constant_weights ? uses[job_weights(&call->job)].value : NO_VALUE;
    const bool keeps_packed = weights >= 0 && !call->log->values.items[weights].written;
    if (!scope->error)
        run_submission(scope, &(Submission){call->header.device, bindings, call->header.use_count,
                                            call->external ? NULL : &call->job,
                                            keeps_packed ? ports[weights].storage : NULL, call->external});
}

void log_interpret(Scope *scope, const Log *log, const Port *ports, const Arg *numbers) {
    int *last_uses = scope_allocate(scope, (size_t)log->values.count, sizeof *last_uses);
    if (!last_uses)
        return;
    find_last_uses(scope, log, last_uses);
    LogReader reader = {log};
    while (!scope->error && log_read_call(&reader)) {
        Scope call;
        scope_nest(&call, scope);
        run_call(&call, &reader, ports, numbers);
        scope_check(scope, error_prefix(scope_close(&call), "%s", reader.header.origin));
        for (int i = 0; i < reader.header.use_count; i++) {
            const int value = reader.uses.items[i].value;
            if (value >= 0 && log->values.items[value].role == ROLE_TEMPORARY && last_uses[value] == reader.calls_read)
                buffer_deallocate(ports[value].buffer);
        }
    }
    scope_check_memory(scope, !reader.failed);
    log_reader_free(&reader);
}
