// Laying temporaries out in one block, where those that are never alive together share memory.
#include "core/plan/schedule/executable.h"

enum {
    ALIGNMENT = 256,
    SKEW = 3 * ALIGNMENT, // keeps equal sizes from landing in the same cache sets
    SIDE_DELAY = 6,       // on a GPU, for how many more actions the memory of a side branch stays reserved
};

typedef struct {
    int first, last; // actions; `first` is -1 for a value that is never used
    int root;        // the value whose memory it overwrites in place, or itself
    size_t bytes, offset;
} Lifetime;

static void extend_life(Lifetime *life, int action, int until) {
    life->first = life->first < 0 ? action : life->first;
    life->last = MAX(life->last, until);
}

static void find_lives(Executable *executable, Lifetime *lives) {
    for (int i = 0; i < executable->values.count; i++)
        lives[i] = (Lifetime){-1, -1, i, (size_t)round_up((int64_t)executable->values.items[i].bytes, ALIGNMENT)};
    for (int i = 0; i < executable->actions.count; i++) {
        const Action *action = &executable->actions.items[i];
        const int until = i + (action->on_the_side && action->recordable ? SIDE_DELAY : 0);
        for (int j = action->first_use; j < action->first_use + action->use_count; j++)
            if (executable->uses.items[j].use.value >= 0)
                extend_life(&lives[executable->uses.items[j].use.value], i, until);
        if (action->workspace >= 0)
            extend_life(&lives[action->workspace], i, until);
        if (action->packed >= 0)
            extend_life(&lives[action->packed], i, until);
    }
    for (int i = 0; i < executable->values.count; i++) {
        Value *value = &executable->values.items[i];
        if (lives[i].first < 0 && (value->role == ROLE_TEMPORARY || value->role == ROLE_DERIVED))
            value->bytes = 0; // fused away
        else if (value->role == ROLE_TEMPORARY && value->device != executable->device)
            value->role = ROLE_REMOTE;
    }
}

// Whether the map reads `input`'s value only where `output` is about to be stored.
static bool overwrites_cleanly(const BoundMap *bound, int input, int output) {
    const Map *map = &bound->map;
    for (int i = 0; i < map_operand_count(map); i++) {
        if (i != input && bound->uses[i].value == bound->uses[input].value)
            return false;
        if (i != output && bound->uses[i].value == bound->uses[output].value)
            return false;
    }
    const Operand *read = &map->operands[input], *written = &map->operands[output];
    return !written->reduce && read->dtype == written->dtype && read->rotated == written->rotated &&
           bound->uses[input].arg.integer == bound->uses[output].arg.integer &&
           !memcmp(read->strides, written->strides, (size_t)map->rank * sizeof(int64_t));
}

// A map's output takes the place of an input that dies there, which is in cache already.
static void reuse_in_place(const Executable *executable, const BoundMap *bound, int action, Lifetime *lives) {
    const Value *values = executable->values.items;
    for (int output = bound->map.input_count; output < map_operand_count(&bound->map); output++) {
        const int born = bound->uses[output].value;
        for (int input = 0; input < bound->map.input_count && lives[born].first == action; input++) {
            const int dying = bound->uses[input].value;
            if (dying < 0 || values[dying].role != ROLE_TEMPORARY || values[born].role != ROLE_TEMPORARY)
                continue;
            Lifetime *root = &lives[lives[dying].root];
            if (root->last == action && lives[born].last > action && values[dying].bytes == values[born].bytes &&
                overwrites_cleanly(bound, input, output)) {
                lives[born].root = lives[dying].root;
                root->last = lives[born].last;
                break;
            }
        }
    }
}

static int larger_first(const void *a, const void *b) {
    const Lifetime *left = *(Lifetime *const *)a, *right = *(Lifetime *const *)b;
    if (left->bytes != right->bytes)
        return left->bytes < right->bytes ? 1 : -1;
    return left->root - right->root;
}

// Largest first, each at the lowest offset that is free for its whole life. The placed ones, at the front of
// `order`, are kept sorted by offset.
static size_t place_all(Lifetime **order, int count) {
    size_t total = 0;
    qsort(order, (size_t)count, sizeof(Lifetime *), larger_first);
    for (int placed = 0; placed < count; placed++) {
        Lifetime *life = order[placed];
        life->bytes += life->bytes % 4096 == 0 ? SKEW : 0;
        for (int i = 0; i < placed && order[i]->offset < life->offset + life->bytes; i++)
            if (order[i]->first <= life->last && life->first <= order[i]->last)
                life->offset = MAX(life->offset, order[i]->offset + order[i]->bytes);
        total = MAX(total, life->offset + life->bytes);
        int at = placed;
        for (; at && order[at - 1]->offset > life->offset; at--)
            order[at] = order[at - 1];
        order[at] = life;
    }
    return total;
}

bk_error *lay_out_arena(Executable *executable, const Ir *ir, const int *step_of_action) {
    const size_t count = (size_t)executable->values.count + 1;
    Lifetime *lives = calloc(count, sizeof(Lifetime) + sizeof(Lifetime *));
    if (!lives)
        return out_of_memory();
    Lifetime **order = (Lifetime **)(lives + count);
    find_lives(executable, lives);
    for (int i = 0; i < executable->actions.count; i++)
        if (ir->steps.items[step_of_action[i]].map_count == 1)
            reuse_in_place(executable, ir->steps.items[step_of_action[i]].maps, i, lives);
    int roots = 0;
    for (int i = 0; i < executable->values.count; i++) {
        const Value *value = &executable->values.items[i];
        if (value->role == ROLE_TEMPORARY && value->bytes && lives[i].root == i)
            order[roots++] = &lives[i];
    }
    executable->arena_bytes = place_all(order, roots);
    for (int i = 0; i < executable->values.count; i++)
        if (executable->values.items[i].role == ROLE_TEMPORARY)
            executable->values.items[i].offset = lives[lives[i].root].offset;
    free(lives);
    return NULL;
}
