// Finding the runs of actions that a GPU launches as one graph, and what each action in them must wait for.
#include "core/plan/executable.h"

// The actions that have touched a value since it was last written, that writer first.
typedef struct {
    ARRAY(int) actions;
    bool has_writer, buried; // its memory has passed whole to a later value, which waited for it
} History;

typedef struct {
    Executable *executable;
    History *histories;
    int *listed;            // for each action, the last action (plus one) that listed it as a wait
    ARRAY(int) inhabitants; // the arena's values so far
    int first, action;
    bool failed;
} Ordering;

static void wait_for(Ordering *ordering, int earlier) {
    if (earlier < ordering->first || earlier == ordering->action || ordering->listed[earlier] == ordering->action + 1)
        return;
    ordering->listed[earlier] = ordering->action + 1;
    ordering->failed |= !ARRAY_PUSH(&ordering->executable->waits, earlier - ordering->first);
}

static void wait_for_history(Ordering *ordering, const History *history, bool all) {
    for (int i = 0; i < (all ? history->actions.count : history->has_writer); i++)
        wait_for(ordering, history->actions.items[i]);
}

static void move_in(Ordering *ordering, int number) {
    const Value *values = ordering->executable->values.items, *value = &values[number];
    for (int i = 0; i < ordering->inhabitants.count; i++) {
        const Value *old = &values[ordering->inhabitants.items[i]];
        History *history = &ordering->histories[ordering->inhabitants.items[i]];
        if (history->buried || old->offset >= value->offset + value->bytes || value->offset >= old->offset + old->bytes)
            continue;
        wait_for_history(ordering, history, true);
        history->buried = old->offset >= value->offset && old->offset + old->bytes <= value->offset + value->bytes;
    }
    ordering->failed |= !ARRAY_PUSH(&ordering->inhabitants, number);
}

static void touch(Ordering *ordering, int number, bool writes) {
    if (number < 0)
        return;
    History *history = &ordering->histories[number];
    if (!history->actions.count && ordering->executable->values.items[number].role == ROLE_TEMPORARY)
        move_in(ordering, number);
    wait_for_history(ordering, history, writes);
    if (writes) {
        history->actions.count = 0;
        history->has_writer = true;
    }
    ordering->failed |= !ARRAY_PUSH(&history->actions, ordering->action);
}

static void order_all(Ordering *ordering) {
    Executable *executable = ordering->executable;
    int last_external = -1;
    ordering->first = executable->hoisted_count;
    for (int i = executable->hoisted_count; i < executable->actions.count; i++) {
        Action *action = &executable->actions.items[i];
        action->first_wait = executable->waits.count;
        ordering->action = i;
        if (action->recordable)
            executable->actions.items[ordering->first].graph_count++;
        else
            ordering->first = i + 1;
        for (int j = action->first_use; j < action->first_use + action->use_count; j++)
            touch(ordering, executable->uses.items[j].use.value, executable->uses.items[j].writes);
        touch(ordering, action->workspace, true);
        if (action->external) {
            wait_for(ordering, last_external);
            last_external = i;
        }
        action->wait_count = executable->waits.count - action->first_wait;
    }
}

bk_error *order_actions(Executable *executable) {
    if (!executable->device || !executable->device->backend->graph_new)
        return NULL;
    Ordering ordering = {executable, calloc((size_t)executable->values.count + 1, sizeof(History)),
                         calloc((size_t)executable->actions.count + 1, sizeof(int))};
    ordering.failed = !ordering.histories || !ordering.listed || !ARRAY_RESERVE(&executable->waits, 1);
    if (!ordering.failed)
        order_all(&ordering);
    for (int i = 0; ordering.histories && i < executable->values.count; i++)
        free(ordering.histories[i].actions.items);
    free(ordering.histories);
    free(ordering.listed);
    free(ordering.inhabitants.items);
    return ordering.failed ? out_of_memory() : NULL;
}
