// Which steps read and write each value, and so which may be moved. A value's writes are listed first, then its reads,
// each by step: a learning rate has as many readers as the model has parameters.
#include "core/plan/ir/ir.h"

static int place_of(const Value *value, Access wanted) {
    int low = 0, high = value->accesses.count;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        const Access access = value->accesses.items[middle];
        if (access.writes == wanted.writes ? access.step < wanted.step : access.writes)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool has_access(const Value *value, int first, int last, bool writes) {
    const int at = place_of(value, (Access){first, writes});
    return at < value->accesses.count && value->accesses.items[at].writes == writes &&
           value->accesses.items[at].step < last;
}

bool is_accessed(const Ir *ir, int number, int first, int last, bool reads_count) {
    const Value *value = &ir->values.items[number];
    return has_access(value, first, last, true) || (reads_count && has_access(value, first, last, false));
}

void add_access(Ir *ir, int number, Access access) {
    Value *value = &ir->values.items[number];
    if (!ARRAY_RESERVE(&value->accesses, value->accesses.count + 1)) {
        ir_check(ir, out_of_memory());
        return;
    }
    const int at = place_of(value, (Access){access.step + 1, access.writes});
    Access *place = value->accesses.items + at;
    memmove(place + 1, place, (size_t)(value->accesses.count++ - at) * sizeof *place);
    *place = access;
}

void step_link(Ir *ir, int position) {
    const Step *step = &ir->steps.items[position];
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        bool writes;
        const int number = step_use(step, i, &writes)->value;
        if (number >= 0)
            add_access(ir, number, (Access){position, writes});
    }
}

void step_unlink(Ir *ir, int position) {
    const Step *step = &ir->steps.items[position];
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        bool writes;
        const int number = step_use(step, i, &writes)->value;
        Value *value = number >= 0 ? &ir->values.items[number] : NULL;
        if (!value || !has_access(value, position, position + 1, writes))
            continue;
        const int at = place_of(value, (Access){position, writes});
        Access *place = value->accesses.items + at;
        memmove(place, place + 1, (size_t)(--value->accesses.count - at) * sizeof *place);
    }
}

void rename_value(Ir *ir, int from, int to) {
    while (ir->values.items[from].accesses.count && !ir->error) {
        const int position = ir->values.items[from].accesses.items[0].step;
        const Step *step = &ir->steps.items[position];
        step_unlink(ir, position);
        for (int i = 0; i < step_use_count(step); i++) {
            bool writes;
            Use *use = step_use(step, i, &writes);
            use->value = use->value == from ? to : use->value;
        }
        step_link(ir, position);
    }
}

bool same_part(const Ir *ir, int step, int other) {
    const Step *a = &ir->steps.items[step], *b = &ir->steps.items[other];
    return a->device == b->device && a->hoisted == b->hoisted;
}

bool may_move(const Ir *ir, int position, int target) {
    const Step *step = &ir->steps.items[position];
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        bool writes;
        const int value = step_use(step, i, &writes)->value;
        // Hoisted steps all run before the others, wherever they stand.
        const int writer = value >= 0 && !step->hoisted ? sole_writer(ir, value) : -1;
        if (writer >= 0 && ir->steps.items[writer].hoisted)
            continue;
        if (value >= 0 && is_accessed(ir, value, MIN(position, target) + 1, MAX(position, target), writes))
            return false;
    }
    return same_part(ir, position, target);
}

bool inputs_change(const Ir *ir, const BoundMap *bound, int first, int last) {
    for (int i = 0; i < bound->map.input_count; i++)
        if (bound->uses[i].value >= 0 && is_accessed(ir, bound->uses[i].value, first, last, false))
            return true;
    return false;
}

int previous_access(const Ir *ir, int number, int position, bool or_reads) {
    const Value *value = &ir->values.items[number];
    int latest = -1;
    for (int i = 0; i < value->accesses.count; i++) {
        const Access access = value->accesses.items[i];
        if (access.step < position && (access.writes || or_reads))
            latest = MAX(latest, access.step);
    }
    return latest;
}

int sole_writer(const Ir *ir, int number) {
    const Value *value = &ir->values.items[number];
    return place_of(value, (Access){0, false}) == 1 ? value->accesses.items[0].step : -1;
}

bool is_needed(const Ir *ir, int number, int writer, int except) {
    const Value *value = &ir->values.items[number];
    if (value->role != ROLE_TEMPORARY && value->role != ROLE_DERIVED)
        return true;
    for (int i = 0; i < value->accesses.count; i++) {
        const Access access = value->accesses.items[i];
        const bool reads = !access.writes || ir->steps.items[access.step].external;
        if (reads && access.step != except && (access.step > writer || value->role == ROLE_DERIVED))
            return true;
    }
    return false;
}
