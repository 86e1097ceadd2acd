// Gathering the small maps that each parameter has, such as casts and updates, into one launch for each kind.
#include "core/plan/passes/passes.h"

static bool works_on_parameter(const Ir *ir, const Step *step) {
    for (int i = 0; step_is_map(step) && !step->hoisted && i < map_operand_count(&step->maps->map); i++) {
        const int value = step->maps->uses[i].value;
        if (value >= 0 && ir->values.items[value].role == ROLE_SLOT && operand_is_full(&step->maps->map, i))
            return !map_reduces(&step->maps->map);
    }
    return false;
}

static bool conflicts(const Ir *ir, int member, int leader) {
    const BoundMap *bound = ir->steps.items[member].maps;
    for (int i = 0; i < map_operand_count(&bound->map); i++)
        if (bound->uses[i].value >= 0 &&
            is_accessed(ir, bound->uses[i].value, leader, leader + 1, i >= bound->map.input_count))
            return true;
    return false;
}

static bool join(Ir *ir, int member, int leader) {
    if (ir->error || !may_move(ir, member, leader) || conflicts(ir, member, leader))
        return false;
    Step *step = &ir->steps.items[leader];
    // Doubles whenever the count reaches a power of two.
    if ((step->map_count & (step->map_count - 1)) == 0) {
        BoundMap *maps = realloc(step->maps, 2 * (size_t)step->map_count * sizeof *maps);
        if (!maps) {
            ir_check(ir, out_of_memory());
            return false;
        }
        step->maps = maps;
    }
    const BoundMap *bound = memcpy(&step->maps[step->map_count++], ir->steps.items[member].maps, sizeof(BoundMap));
    step_kill(ir, member);
    for (int i = 0; i < map_operand_count(&bound->map); i++)
        if (bound->uses[i].value >= 0)
            add_access(ir, bound->uses[i].value, (Access){leader, i >= bound->map.input_count});
    return true;
}

// Tries moving the members down to the last one, which suits updates, then up to the first, which suits casts. Repeats
// with those that are left.
static void gather(Ir *ir, int *members, int count) {
    for (int turn = 0; count > 1; turn++) {
        const bool sinks = turn % 2 == 0;
        const int leader = members[sinks ? count - 1 : 0];
        for (int i = 1; i < count; i++) {
            int *member = &members[sinks ? count - 1 - i : i];
            *member = join(ir, *member, leader) ? -1 : *member;
        }
        const bool done = !sinks || ir->steps.items[leader].map_count > 1;
        int left = 0;
        for (int i = 0; i < count; i++)
            if (members[i] >= 0 && !(done && members[i] == leader))
                members[left++] = members[i];
        count = left;
    }
}

// Kinds are taken from the last step back, since moving an update down lets its producers move too.
void batch_parameter_work(Ir *ir) {
    int *waiting = malloc(2 * ((size_t)ir->steps.count + 1) * sizeof(int)), count = 0;
    if (!waiting) {
        ir_check(ir, out_of_memory());
        return;
    }
    int *members = waiting + ir->steps.count;
    for (int position = 0; position < ir->steps.count; position++)
        if (works_on_parameter(ir, &ir->steps.items[position]))
            waiting[count++] = position;
    while (count && !ir->error) {
        const int last = waiting[count - 1];
        int found = 0, left = 0;
        for (int i = 0; i < count; i++) {
            if (same_part(ir, waiting[i], last) &&
                maps_are_alike(&ir->steps.items[waiting[i]].maps->map, &ir->steps.items[last].maps->map))
                members[found++] = waiting[i];
            else
                waiting[left++] = waiting[i];
        }
        count = left;
        gather(ir, members, found);
    }
    free(waiting);
}
