// Finding rolls: two copies that swap the two parts of every run of elements. As row maps, rolls along several axes
// are one kernel, which its neighbours can absorb.
#include "backends/rows.h"
#include "core/plan/ir/row_map.h"
#include "core/plan/passes/passes.h"

enum { SHORTEST_ROW = 16, BEST_ROW = 1024 };

// A copy of `count` elements from each of `runs` runs.
typedef struct {
    int64_t runs, count, period;
    int64_t from, to; // of the first element, in bytes
} Part;

static bool find_part(const Step *step, Part *part) {
    if (!step_is_map(step) || step->hoisted || !is_plain_copy(step->maps))
        return false;
    const Map *map = &step->maps->map;
    const int64_t *from = map->operands[0].strides, *to = map->operands[1].strides;
    *part = (Part){row_count(map), row_length(map), map->rank == 2 ? from[0] : 0, step->maps->uses[0].arg.integer,
                   step->maps->uses[1].arg.integer};
    return map->rank <= 2 && from[map->rank - 1] == 1 && to[map->rank - 1] == 1 && from[0] == to[0];
}

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

// Gives the roll the longest rows up to BEST_ROW that its rotations, which count elements, leave whole.
static bool cut_into_rows(RowMap *roll, int64_t elements) {
    int64_t whole = 0;
    for (int i = 0; i < roll->rotations.count; i++)
        whole = common_divisor(common_divisor(whole, roll->rotations.items[i].period), roll->rotations.items[i].shift);
    int64_t length = MIN(whole, BEST_ROW);
    while (length >= SHORTEST_ROW && whole % length)
        length--;
    if (length < SHORTEST_ROW)
        return false;
    const Operand *operands = roll->bound.map.operands;
    roll->bound =
        matrix_copy(elements / length, length, operands[0].dtype, MIN(operands[0].alignment, operands[1].alignment),
                    roll->bound.uses[0], roll->bound.uses[1]);
    roll->bound.map.operands[0].rotated = true;
    return rescale_rotations(&roll->rotations, 1, length);
}

// Where the roll's input is another roll's output, it reads that one's input instead.
static void read_through(const Ir *ir, RowMap *roll, int64_t elements, int position) {
    const Use *input = &roll->bound.uses[0];
    const int writer = sole_writer(ir, input->value);
    if (writer < 0 || writer > position || !step_is_row_map(&ir->steps.items[writer]) ||
        !same_part(ir, writer, position))
        return;
    RowMap earlier = step_row_map(&ir->steps.items[writer]);
    const Map *map = &earlier.bound.map;
    if (earlier.rotations.count == MAX_ROTATIONS || earlier.bound.uses[1].arg.integer != input->arg.integer ||
        shape_product(map->shape, map->rank) != elements ||
        map->operands[1].dtype != roll->bound.map.operands[0].dtype ||
        earlier.bound.uses[0].value == roll->bound.uses[1].value || inputs_change(ir, &earlier.bound, writer, position))
        return;
    rescale_rotations(&earlier.rotations, row_length(map), 1);
    for (int i = 0; i < earlier.rotations.count; i++)
        roll->rotations.items[roll->rotations.count++] = earlier.rotations.items[i];
    roll->bound.uses[0] = earlier.bound.uses[0];
    roll->bound.map.operands[0] = map->operands[0];
}

static void find_roll(Ir *ir, int first, int second) {
    const Step *steps[] = {&ir->steps.items[first], &ir->steps.items[second]};
    Part parts[2];
    if (!steps[0]->device->backend->longest_row || !find_part(steps[0], &parts[0]) || !find_part(steps[1], &parts[1]))
        return;
    const int lower = parts[1].to < parts[0].to; // the part that is stored first in each run
    const Part *head = &parts[lower], *tail = &parts[!lower];
    const BoundMap *to_head = steps[lower]->maps, *to_tail = steps[!lower]->maps;
    const int64_t size = dtype_size(to_head->map.operands[0].dtype), period = head->count + tail->count;
    if (to_head->uses[0].value != to_tail->uses[0].value || to_head->uses[0].value == to_head->uses[1].value ||
        to_head->map.operands[0].dtype != to_tail->map.operands[0].dtype || head->runs != tail->runs ||
        (head->runs > 1 && (head->period != period || tail->period != period)) ||
        tail->to != head->to + head->count * size || head->from != tail->from + tail->count * size ||
        !may_move(ir, first, second))
        return;
    RowMap roll = {*to_head, {1, {{period, tail->count}}}};
    roll.bound.uses[0] = to_tail->uses[0];
    roll.bound.map.operands[0] = to_tail->map.operands[0];
    read_through(ir, &roll, head->runs * period, second);
    if (!cut_into_rows(&roll, head->runs * period))
        return;
    step_kill(ir, first);
    step_set_row_map(ir, second, second, &roll);
}

void find_rolls(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++) {
        const Step *step = &ir->steps.items[position];
        if (!step_is_map(step) || !is_plain_copy(step->maps))
            continue;
        const int earlier = previous_access(ir, step->maps->uses[1].value, position, false);
        if (earlier >= 0)
            find_roll(ir, earlier, position);
    }
    drop_dead_work(ir);
}
