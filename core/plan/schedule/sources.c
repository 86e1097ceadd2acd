// Finding the values that only packing reads, such as a weight or its folded copy. Runs can do without them.
#include "core/plan/schedule/executable.h"

// What a value is wanted for, unless it is the number of the one action that packs it, or something made from it.
enum { UNREAD = -2, KEPT = -1 };

static int joined(int purpose, int other) {
    return purpose == UNREAD ? other : other == UNREAD || other == purpose ? purpose : KEPT;
}

static void visit_running(Executable *executable, int position, int *purposes) {
    const Action *action = &executable->actions.items[position];
    for (int i = 0; i < action->use_count; i++) {
        const int value = executable->uses.items[action->first_use + i].use.value;
        const bool is_packed = action->kernel->packed_suffices && action->weight_count == 1 && i == action->weights[0];
        if (value < 0)
            continue;
        executable->values.items[value].used_by_runs |= !is_packed;
        purposes[value] = joined(purposes[value], is_packed ? position : KEPT);
    }
}

static void visit_hoisted(Executable *executable, int position, int *purposes) {
    Action *action = &executable->actions.items[position];
    const ActionUse *first = &executable->uses.items[action->first_use], *end = first + action->use_count;
    int purpose = UNREAD;
    for (const ActionUse *use = first; use < end; use++)
        if (use->use.value >= 0 && is_private(&executable->values.items[use->use.value])) // so order matters
            purpose = KEPT;
        else if (use->use.value >= 0 && use->writes)
            purpose = joined(purpose, purposes[use->use.value]);
    action->packed_by = MAX(purpose, KEPT);
    for (const ActionUse *use = first; use < end; use++)
        if (use->use.value >= 0 && use->writes)
            executable->values.items[use->use.value].transient = purpose >= 0;
        else if (use->use.value >= 0)
            purposes[use->use.value] = joined(purposes[use->use.value], action->packed_by);
}

bk_error *find_sources_of_packing(Executable *executable) {
    int *purposes = calloc((size_t)executable->values.count + 1, sizeof *purposes);
    if (!purposes)
        return out_of_memory();
    for (int i = 0; i < executable->values.count; i++)
        purposes[i] = UNREAD;
    for (int i = executable->actions.count - 1; i >= 0; i--)
        (i < executable->hoisted_count ? visit_hoisted : visit_running)(executable, i, purposes);
    free(purposes);
    return NULL;
}
