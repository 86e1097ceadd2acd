// Seeded random maps: programs, types, shapes, strides and reductions.
#include <float.h>

#include "tests/backend/harness/programs.h"

static int64_t random_extent(int64_t room) {
    static const int64_t extents[] = {1, 2, 3, 4, 5, 7, 16, 17, 20, 24, 33, 50, 64, 130, 257, 1100, 5000, 70001};
    int64_t extent = room + 1;
    while (extent > room)
        extent = extents[random_int(0, COUNT_OF(extents) - 1)];
    return extent;
}

static Map random_space(int64_t most_elements) {
    Map map = test_map((int)random_int(1, 4), INTS(0));
    const int first = (int)random_int(0, map.rank - 1);
    for (int i = 0; i < map.rank; i++)
        most_elements /= map.shape[(first + i) % map.rank] = random_extent(most_elements);
    return map;
}

// Mostly dense; sometimes in another order, with gaps, or backwards. Axes in `skipped` get stride 0.
static void random_strides(const Map *map, uint32_t skipped, bool is_input, int64_t *strides) {
    int order[MAX_RANK] = {0};
    const bool shuffles = random_int(0, 3) == 0, has_gaps = random_int(0, 5) == 0;
    for (int i = 0; i < map->rank; i++) {
        const int other = shuffles ? (int)random_int(0, i) : i;
        order[i] = order[other];
        order[other] = i;
    }
    int64_t step = 1;
    for (int i = map->rank - 1; i >= 0; i--) {
        const int axis = order[i];
        step *= has_gaps ? random_int(1, i == map->rank - 1 ? 4 : 2) : 1;
        strides[axis] = skipped >> axis & 1 ? 0 : is_input && has_gaps && random_int(0, 2) == 0 ? -step : step;
        step *= skipped >> axis & 1 ? 1 : map->shape[axis];
    }
}

static uint32_t random_axes(const Map *map) { return (uint32_t)random_int(0, (1 << map->rank) - 1); }

static int other_types_in_ten = 2;

static DType random_type(DType usual) {
    return random_int(1, 10) > other_types_in_ten ? usual : (DType)random_int(1, DTYPE_LIMIT - 1);
}

static void add_inputs(Draft *draft, int count) {
    for (int i = 0; i < count; i++) {
        int64_t strides[MAX_RANK];
        random_strides(draft->map, random_int(0, 1) ? random_axes(draft->map) : 0, true, strides);
        const int64_t kind = random_int(0, 11);
        if (kind == 0)
            draft_input(draft, OPERAND_SCALAR, random_int(0, 1) ? BK_F64 : BK_I64, NULL);
        else if (kind == 1)
            draft_input(draft, OPERAND_INDEX, BK_I64, strides);
        else
            draft_input(draft, OPERAND_MEMORY, random_type(draft->lane), strides);
    }
}

static void add_outputs(Draft *draft, int count, bool reduces) {
    const uint32_t axes = random_axes(draft->map);
    for (int i = 0; i < count; i++) {
        const Reduce reduce =
            reduces && (i == 0 || random_int(0, 2)) ? (Reduce)random_int(REDUCE_SUM, REDUCE_VARIANCE) : REDUCE_NONE;
        int64_t strides[MAX_RANK];
        random_strides(draft->map, reduce ? axes : 0, false, strides);
        const DType exact = reduce >= REDUCE_MEAN && draft->lane == BK_I64 ? BK_F64 : draft->lane;
        test_output(draft->map, draft_pick(draft), reduce ? exact : random_type(exact), reduce, strides);
    }
}

// Lets each stored output overwrite an input of its type, where there is one with the same strides.
static void run_in_place(Trial *trial, const Map *map) {
    bool taken[MAP_MAX_OPERANDS] = {0};
    for (int out = map->input_count; out < map_operand_count(map); out++)
        for (int in = 0; in < map->input_count && trial->buffers[out].same_as < 0; in++) {
            const Operand *output = &map->operands[out], *input = &map->operands[in];
            if (!taken[in] && !output->reduce && input->kind == OPERAND_MEMORY && input->dtype == output->dtype &&
                memcmp(input->strides, output->strides, sizeof input->strides) == 0) {
                taken[in] = true;
                trial->buffers[out].same_as = in;
            }
        }
}

static bool random_map_matches(DType lane, int64_t most_elements, int inputs, int instructions, bool reduces) {
    Map map = random_space(most_elements);
    Draft draft = {&map, lane};
    add_inputs(&draft, (int)random_int(1, inputs));
    draft_instructions(&draft, (int)random_int(0, instructions));
    add_outputs(&draft, (int)random_int(1, MAX(inputs / 2, 1)), reduces);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    fill_exactly(trial);
    if (random_int(0, 1))
        run_in_place(trial, &map);
    const bool matches = trial_matches(trial);
    if (!matches)
        note_map(&map);
    trial_free(trial);
    return matches;
}

static void check_family(const char *name, int count, int64_t most_elements, int inputs, int instructions,
                         bool reduces) {
    static const DType lanes[] = {BK_F32, BK_F64, BK_I64};
    for (int i = 0; i < COUNT_OF(lanes); i++) {
        bool all_match = true;
        for (int left = lanes[i] == BK_F32 ? count : count / 3; left > 0 && all_match; left--)
            all_match = random_map_matches(lanes[i], most_elements, inputs, instructions, reduces);
        tap_ok(all_match, "%s in %s", name, dtype_name(dtype_lane(lanes[i])));
    }
}

// Each value is read again after all are made, so generated code must keep some on its stack.
static void check_crowded_registers(int values, bool are_masks) {
    Map map = test_map(2, INTS(9, 75));
    const int x = test_input(&map, OPERAND_MEMORY, BK_BF16, NULL),
              y = test_input(&map, OPERAND_MEMORY, BK_F32, INTS(0, 1));
    int made[MAP_MAX_CODE], last = x;
    for (int i = 0; i < values; i++) {
        made[i] = test_code(&map, are_masks ? CODE_LT : i % 2 ? CODE_ADD : CODE_SUB, last, i % 3 ? y : x, 0);
        last = are_masks ? test_code(&map, CODE_SELECT, made[i], test_code(&map, CODE_ADD, last, y, 0), x) : made[i];
    }
    for (int i = 0; i < values; i++)
        last = are_masks ? test_code(&map, CODE_SELECT, made[i], test_code(&map, CODE_SUB, last, x, 0), last)
                         : test_code(&map, CODE_ADD, last, made[i], 0);
    test_output(&map, last, BK_F32, REDUCE_NONE, NULL);
    test_output(&map, last, BK_F32, REDUCE_SUM, INTS(0, 1));
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    fill_exactly(trial);
    trial_check(trial, "%d %s at once", values, are_masks ? "masks" : "values");
}

// Transposes, fills and strided copies.
static void check_moves(DType dtype) {
    bool all_match = true;
    for (int left = 400; left > 0 && all_match; left--) {
        Map map = random_space(12000);
        int64_t from[MAX_RANK], to[MAX_RANK];
        random_strides(&map, random_int(0, 4) ? 0 : random_axes(&map), true, from);
        random_strides(&map, 0, false, to);
        test_output(&map, test_input(&map, OPERAND_MEMORY, dtype, from), dtype, REDUCE_NONE, to);
        const Job job = map_job(&map, 1);
        Trial *trial = trial_new(&job);
        trial_fill(trial, 0, 0, 255);
        trial->tolerance = DBL_MIN;
        if (!(all_match = trial_matches(trial)))
            note_map(&map);
        trial_free(trial);
    }
    tap_ok(all_match, "moves of %s", dtype_name(dtype));
}

// These read their input where it lies, which may also be overwritten.
static void check_reductions_of_bf16(void) {
    bool all_match = true;
    for (int left = 300; left > 0 && all_match; left--) {
        Map map = random_space(20000);
        const int x = test_input(&map, OPERAND_MEMORY, BK_BF16, NULL);
        const uint32_t axes = random_axes(&map);
        if (random_int(0, 2) == 0)
            test_output(&map, test_code(&map, CODE_NEG, x, 0, 0), BK_BF16, REDUCE_NONE, NULL);
        for (int64_t count = random_int(1, 3); count > 0; count--) {
            int64_t strides[MAX_RANK];
            random_strides(&map, axes, false, strides);
            test_output(&map, x, BK_F32, (Reduce)random_int(REDUCE_SUM, REDUCE_VARIANCE), strides);
        }
        const Job job = map_job(&map, 1);
        Trial *trial = trial_new(&job);
        fill_exactly(trial);
        run_in_place(trial, &map);
        if (!(all_match = trial_matches(trial)))
            note_map(&map);
        trial_free(trial);
    }
    tap_ok(all_match, "plain reductions of bf16");
}

// The gradient of a pixel shuffle, with that of the bias before it.
static void check_stores_against_the_grain(void) {
    Map map = test_map(5, INTS(12, 20, 64, 2, 2));
    const int x = test_input(&map, OPERAND_MEMORY, BK_BF16, INTS(5120, 128, 1, 2560, 64));
    test_output(&map, x, BK_F32, REDUCE_SUM, INTS(0, 0, 4, 2, 1));
    test_output(&map, x, BK_BF16, REDUCE_NONE, NULL);
    const Job job = map_job(&map, 1);
    Trial *trial = trial_new(&job);
    tap_ok(strstr(trial_algorithm(trial), "two passes"),
           "stores that a reduction would scatter get a pass of their own");
    trial_check(trial, "and both passes are right");
}

// Counts the map in `*found` if its algorithm has the word `wanted`.
static bool matches_with(const Map *map, const char *wanted, int *found) {
    const Job job = map_job(map, 1);
    Trial *trial = trial_new(&job);
    fill_exactly(trial);
    if (random_int(0, 1))
        run_in_place(trial, map);
    *found += strstr(trial_algorithm(trial), wanted) != NULL;
    const bool matches = trial_matches(trial);
    if (!matches)
        note_map(map);
    trial_free(trial);
    return matches;
}

// (images, pixels, groups, channels), as in a group norm, with inputs for each group and for each channel.
static void check_expanded_inputs(void) {
    int expanded = 0, matching = 0, count = 0;
    for (; count < 100 && matching == count; count++) {
        const int64_t groups = random_int(2, 33), width = random_int(2, 20);
        Map map = test_map(4, INTS(random_int(1, 3), 9000 / (groups * width) + 9, groups, width));
        Draft draft = {&map, random_int(0, 3) ? BK_F32 : BK_F64};
        draft_input(&draft, OPERAND_MEMORY, random_type(draft.lane), NULL);
        draft_input(&draft, OPERAND_MEMORY, random_type(draft.lane), INTS(groups * random_int(0, 1), 0, 1, 0));
        draft_input(&draft, OPERAND_MEMORY, random_type(draft.lane), INTS(0, 0, width * random_int(0, 1), 1));
        draft_instructions(&draft, (int)random_int(2, 8));
        test_output(&map, draft_pick(&draft), random_type(draft.lane), REDUCE_NONE, NULL);
        if (random_int(0, 1))
            test_output(&map, draft_pick(&draft), draft.lane, REDUCE_SUM, INTS(groups * width, 0, width, 1));
        matching += matches_with(&map, "expanded", &expanded);
    }
    tap_ok(matching == count && expanded == count, "%d maps with small inputs expanded", expanded);
}

static void check_short_sums(void) {
    static const DType lanes[] = {BK_F32, BK_F32, BK_F64, BK_I64};
    int unrolled = 0, matching = 0, count = 0;
    for (; count < 150 && matching == count; count++) {
        Map map = test_map(4, INTS(70, 2, 65, 2));
        const uint32_t axes = (uint32_t)(const int[]){2, 8, 10}[count % 3];
        map.shape[axes == 2 ? 1 : 3] = axes == 10 ? 2 : random_int(2, 4);
        Draft draft = {&map, lanes[count % COUNT_OF(lanes)]};
        add_inputs(&draft, (int)random_int(1, 3));
        draft_instructions(&draft, (int)random_int(0, 5));
        for (int64_t i = random_int(1, 3) - 1; i >= 0; i--) {
            const bool sums = !i || random_int(0, 1);
            int64_t strides[MAX_RANK];
            random_strides(&map, sums ? axes : 0, false, strides);
            test_output(&map, draft_pick(&draft), draft.lane, sums ? REDUCE_SUM : REDUCE_NONE, strides);
        }
        matching += matches_with(&map, "unrolled", &unrolled);
    }
    tap_ok(matching == count && unrolled == count, "%d short sums unrolled", unrolled);
}

static void check_repeats(DType dtype) {
    bool all_match = true;
    for (int64_t times = 2; times <= 17; times++) {
        Map map = test_map(2, INTS(1003, times));
        test_output(&map, test_input(&map, OPERAND_MEMORY, dtype, INTS(1, 0)), dtype, REDUCE_NONE, NULL);
        const Job job = map_job(&map, 1);
        Trial *trial = trial_new(&job);
        trial_fill(trial, 0, 0, 255);
        trial->tolerance = DBL_MIN;
        all_match &= trial_matches(trial);
        trial_free(trial);
    }
    tap_ok(all_match, "repeats of each %s", dtype_name(dtype));
}

// Large enough to be prefetched.
static void check_large_sums(void) {
    Map map = test_map(2, INTS(11000, 147));
    const int x = test_input(&map, OPERAND_MEMORY, BK_BF16, NULL), y = test_input(&map, OPERAND_MEMORY, BK_F32, NULL);
    test_output(&map, test_code(&map, CODE_MUL, x, y, 0), BK_F32, REDUCE_SUM, INTS(0, 1));
    const Job job = map_job(&map, 1);
    check_job(&job, "sums of a map larger than the cache");
}

// An optimizer's update: many sizes, some gradients in another layout, all in place.
static void check_many_maps(void) {
    enum { COUNT = 60 };
    static Map maps[COUNT];
    for (int i = 0; i < COUNT; i++) {
        const int64_t rows = random_extent(64), columns = random_extent(i ? 1100 : 5000);
        Map *map = &maps[i];
        *map = i % 4 ? test_map(1, INTS(rows * columns)) : test_map(2, INTS(rows, columns));
        const int weight = test_input(map, OPERAND_MEMORY, BK_F32, NULL);
        const int momentum = test_input(map, OPERAND_MEMORY, BK_F32, NULL);
        const int gradient = test_input(map, OPERAND_MEMORY, BK_F32, INTS(1, rows));
        const int rate = test_input(map, OPERAND_MEMORY, BK_F32, INTS(0));
        const int kept = test_code(map, CODE_MUL, momentum, test_constant(map, BK_F32, 0.9), 0);
        const int velocity = test_code(map, CODE_ADD, kept, gradient, 0);
        const int moved = test_code(map, CODE_SUB, weight, test_code(map, CODE_MUL, rate, velocity, 0), 0);
        test_output(map, moved, BK_F32, REDUCE_NONE, NULL);
        test_output(map, velocity, BK_F32, REDUCE_NONE, NULL);
    }
    const Job job = map_job(maps, COUNT);
    Trial *trial = trial_new(&job);
    for (int first = 0; first < trial->arg_count; first += 6) {
        trial->buffers[first + 4].same_as = first;
        trial->buffers[first + 5].same_as = first + 1;
    }
    trial_check(trial, "%d maps in one job", COUNT);
}

int main(void) {
    require_backend("cpu"); // a GPU would compile each program
    check_family("copies", 300, 12000, 1, 0, false);
    check_family("short programs", 300, 3000, 4, 6, false);
    check_family("long programs", 90, 2000, 18, 80, false);
    check_family("short programs with reductions", 400, 6000, 4, 4, true);
    check_family("long programs with reductions", 60, 2000, 16, 60, true);
    check_family("maps for several threads", 18, 150000, 4, 4, false);
    check_family("reductions for several threads", 36, 150000, 4, 3, true);
    check_many_maps();
    check_large_sums();
    check_stores_against_the_grain();
    check_expanded_inputs();
    check_short_sums();
    check_crowded_registers(20, false);
    check_crowded_registers(50, false);
    check_crowded_registers(20, true);
    other_types_in_ten = 10;
    check_family("copies between all types", 600, 12000, 1, 0, false);
    check_family("programs on all types", 450, 4000, 5, 10, false);
    check_family("reductions of all types", 300, 6000, 4, 5, true);
    check_reductions_of_bf16();
    static const DType sizes[] = {BK_U8, BK_BF16, BK_F32, BK_F64};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        check_moves(sizes[i]);
        check_repeats(sizes[i]);
    }
    return tap_done();
}
