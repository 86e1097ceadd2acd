// A gradient that recomputes a ReLU or a clamp only to see where it acted can look at that op's input instead.
#include "core/plan/passes/producer.h"

static bool skip_relu(Map *map, Instruction *test) {
    if (test->code != CODE_LE || map->code[test->a].code != CODE_RELU || map->code[test->b].code != CODE_CONSTANT ||
        map->code[test->b].constant != 0)
        return false;
    test->a = map->code[test->a].a;
    return true;
}

// Rewrites `clip <= low || high <= clip`. Both tests go together, since each alone would differ if low > high.
static bool skip_clip(Map *map, int position) {
    Instruction *either = &map->code[position];
    if (either->code != CODE_OR || map->code[either->a].code != CODE_LE || map->code[either->b].code != CODE_LE)
        return false;
    const Instruction low = map->code[either->a], high = map->code[either->b], clip = map->code[low.a];
    if (clip.code != CODE_CLIP || high.b != low.a || low.b != clip.b || high.a != clip.c)
        return false;
    const int below = map_emit(map, CODE_LE, low.lane, clip.a, clip.b, 0, 0);
    const int above = map_emit(map, CODE_LE, low.lane, clip.c, clip.a, 0, 0);
    if (below < 0 || above < 0)
        return false;
    *either = (Instruction){CODE_OR, either->lane, (uint16_t)below, (uint16_t)above};
    return true;
}

void simplify_masks(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++) {
        const BoundMap *old = step_map(&ir->steps.items[position]);
        if (!old || !(uses_instruction(old, CODE_RELU) || uses_instruction(old, CODE_CLIP)))
            continue;
        BoundMap bound = *old;
        bool changed = false;
        for (int i = 0; i < old->map.length; i++)
            changed |= skip_relu(&bound.map, &bound.map.code[i]) || skip_clip(&bound.map, i);
        if (!changed)
            continue;
        prune_outputs(&bound, ALL_OUTPUTS); // which also puts the code in order again
        replace_step_map(ir, position, &bound);
    }
}
