// Finding the runs of actions that a GPU launches as one graph, and what each action in them must wait for.
#include "core/plan/schedule/executable.h"

// The actions that have touched a value since it was last written, that writer first.
typedef struct {
    ARRAY(int) actions;
    bool has_writer;
    bool overwritten; // a later value has taken all of its memory, so waiting for that one is enough
} Users;

typedef struct {
    Executable *executable;
    Users *users;
    int *listed;       // for each action, the last action (plus one) that listed it as a wait
    ARRAY(int) placed; // the arena's values so far
    int first, action;
    bool failed;
} Ordering;

static void wait_for(Ordering *ordering, int earlier) {
    if (earlier < ordering->first || earlier == ordering->action || ordering->listed[earlier] == ordering->action + 1)
        return;
    ordering->listed[earlier] = ordering->action + 1;
    ordering->failed |= !ARRAY_PUSH(&ordering->executable->waits, earlier - ordering->first);
}

static void wait_for_users(Ordering *ordering, const Users *users, bool all) {
    for (int i = 0; i < (all ? users->actions.count : users->has_writer); i++)
        wait_for(ordering, users->actions.items[i]);
}

// A value's first use waits for all users of the earlier values that lay in its part of the arena.
static void claim_memory(Ordering *ordering, int number) {
    const Value *values = ordering->executable->values.items, *value = &values[number];
    for (int i = 0; i < ordering->placed.count; i++) {
        const Value *old = &values[ordering->placed.items[i]];
        Users *users = &ordering->users[ordering->placed.items[i]];
        if (users->overwritten || old->offset >= value->offset + value->bytes ||
            value->offset >= old->offset + old->bytes)
            continue;
        wait_for_users(ordering, users, true);
        users->overwritten = old->offset >= value->offset && old->offset + old->bytes <= value->offset + value->bytes;
    }
    ordering->failed |= !ARRAY_PUSH(&ordering->placed, number);
}

static void touch(Ordering *ordering, int number, bool writes) {
    if (number < 0)
        return;
    Users *users = &ordering->users[number];
    if (!users->actions.count && ordering->executable->values.items[number].role == ROLE_TEMPORARY)
        claim_memory(ordering, number);
    wait_for_users(ordering, users, writes);
    if (writes) {
        users->actions.count = 0;
        users->has_writer = true;
    }
    ordering->failed |= !ARRAY_PUSH(&users->actions, ordering->action);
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
    if (!executable->device || !executable->device->backend->records_graphs)
        return NULL;
    Ordering ordering = {executable, calloc((size_t)executable->values.count + 1, sizeof(Users)),
                         calloc((size_t)executable->actions.count + 1, sizeof(int))};
    ordering.failed = !ordering.users || !ordering.listed || !ARRAY_RESERVE(&executable->waits, 1);
    if (!ordering.failed)
        order_all(&ordering);
    for (int i = 0; ordering.users && i < executable->values.count; i++)
        free(ordering.users[i].actions.items);
    free(ordering.users);
    free(ordering.listed);
    free(ordering.placed.items);
    return ordering.failed ? out_of_memory() : NULL;
}
