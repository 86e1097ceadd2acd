#include "backends/cpu/map/rewrites.h"

#include "backends/cpu/map/layout.h"
#include "backends/cpu/map/passes.h"

enum { LEAST_ELEMENTS = 8 << 10 }; // a smaller map does not repay more kernels

static int64_t stride_of(const Operand *operand, int axis) {
    return operand->kind == OPERAND_SCALAR ? 0 : operand->strides[axis];
}

// ---- Stores and reductions that want different walks ----

static bk_error *add_half(const Map *whole, bool reduces, Passes *passes) {
    Map map = *whole;
    Route routes[MAP_MAX_OPERANDS];
    int count = 0;
    for (int i = 0; i < map_operand_count(whole); i++)
        if (i < whole->input_count || reduces == (whole->operands[i].reduce != REDUCE_NONE)) {
            routes[count] = (Route){i};
            map.operands[count++] = whole->operands[i];
        }
    map.output_count = count - map.input_count;
    return passes_add(passes, &map, routes);
}

// The stores come last, since they may overwrite the inputs.
static bk_error *add_halves(const Map *whole, Passes *passes) {
    TRY(add_half(whole, true, passes));
    return add_half(whole, false, passes);
}

// ---- Short rows that small inputs keep apart, such as the statistics of a group norm ----

static bool parts_last_axes(const Map *map, const Operand *operand) {
    const int last = map->rank - 1;
    return stride_of(operand, last - 1) != stride_of(operand, last) * map->shape[last];
}

// Of a dense copy that repeats the operand along the last two axes. Gives its number of elements.
static int64_t expanded_shape(const Map *map, const Operand *operand, int64_t *shape, int64_t *strides) {
    int64_t count = 1;
    for (int axis = map->rank - 1; axis >= 0; axis--) {
        const bool varies = axis >= map->rank - 2 || operand->strides[axis];
        shape[axis] = varies ? map->shape[axis] : 1;
        strides[axis] = varies ? count : 0;
        count *= shape[axis];
    }
    return count;
}

static bool gains_by_expanding(const Map *map) {
    enum { SHORT_ROW = 4 * WIDEST_VECTOR, LONGEST_MERGED_ROW = 4096, LEAST_REUSE = 8 };
    const int last = map->rank - 1;
    if (map->rank < 3 || map->shape[last] >= SHORT_ROW || map->shape[last - 1] * map->shape[last] > LONGEST_MERGED_ROW)
        return false;
    bool varies_by_row = false; // if none does, the layout takes several rows as one anyway
    for (int i = 0; i < map_operand_count(map); i++) {
        const Operand *operand = &map->operands[i];
        int64_t shape[MAX_RANK], strides[MAX_RANK];
        if (!parts_last_axes(map, operand))
            continue;
        if (i >= map->input_count || operand->kind != OPERAND_MEMORY ||
            LEAST_REUSE * expanded_shape(map, operand, shape, strides) > shape_product(map->shape, map->rank))
            return false;
        varies_by_row |= operand->strides[last - 1] != 0;
    }
    return varies_by_row;
}

static bk_error *add_expanded(const Map *whole, Passes *passes) {
    Map map = *whole;
    Route routes[MAP_MAX_OPERANDS];
    for (int i = 0; i < map_operand_count(whole); i++) {
        const Operand *small = &whole->operands[i];
        routes[i] = (Route){i};
        if (!parts_last_axes(whole, small))
            continue;
        int64_t shape[MAX_RANK], *strides = map.operands[i].strides;
        routes[i] =
            passes_reserve(passes, (size_t)(expanded_shape(whole, small, shape, strides) * dtype_size(small->dtype)));
        const Map copy = copy_map(whole->rank, shape, small->dtype, small->strides, small->dtype, strides, REDUCE_NONE);
        TRY(passes_add(passes, &copy, (Route[]){{i}, routes[i]}));
    }
    return passes_add(passes, &map, routes);
}

// ---- Sums of a few terms, which are quicker to add than to tally ----

// The positions along the summed axes.
typedef struct {
    int count;
    bool is_summed[MAX_RANK];
} Terms;

// Their count is 0 unless all reductions are short sums in their own lanes.
static Terms find_terms(const Map *map) {
    enum { MOST_TERMS = 4 };
    Terms terms = {0};
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        if (!output->reduce)
            continue;
        int64_t count = 1;
        for (int axis = 0; axis < map->rank; axis++)
            count *= (terms.is_summed[axis] = !output->strides[axis]) ? map->shape[axis] : 1;
        if (output->reduce != REDUCE_SUM || dtype_lane(output->dtype) != map->code[output->value].lane ||
            count > MOST_TERMS)
            return (Terms){0};
        terms.count = (int)count;
    }
    return terms;
}

static int copies_of(const Map *map, const Terms *terms, const Operand *operand) {
    for (int axis = 0; axis < map->rank; axis++)
        if (terms->is_summed[axis] && stride_of(operand, axis))
            return terms->count;
    return 1;
}

static bool gains_by_unrolling(const Map *map) {
    const Terms terms = find_terms(map);
    int operands = 0, length = terms.count * map->length;
    for (const Operand *operand = map->operands; operand < map->operands + map_operand_count(map); operand++) {
        operands += copies_of(map, &terms, operand);
        length += operand->reduce ? 1 + terms.count : 0;
    }
    return terms.count > 1 && operands <= MAP_MAX_OPERANDS && length <= MAP_MAX_CODE;
}

static Route route_to_term(const Map *map, const Terms *terms, int operand, int64_t term) {
    int64_t offset = 0;
    for (int axis = map->rank - 1; axis >= 0; axis--)
        if (terms->is_summed[axis]) {
            offset += term % map->shape[axis] * stride_of(&map->operands[operand], axis);
            term /= map->shape[axis];
        }
    return (Route){operand, operand_span(&map->operands[operand], offset, 0).row_step};
}

// Each term gets a copy of the code. `firsts` has the number of each operand's first copy.
static void repeat_code(const Map *whole, const Terms *terms, const int *firsts, Map *map) {
    map->length = 0;
    for (int term = 0; term < terms->count; term++)
        for (int i = 0; i < whole->length; i++) {
            Instruction *made = &map->code[map->length++];
            *made = whole->code[i];
            uint16_t *arguments[] = {&made->a, &made->b, &made->c};
            for (int number = 0; number < code_arity(made->code); number++)
                *arguments[number] += term * whole->length;
            if (made->code == CODE_LOAD)
                made->a = (uint16_t)(firsts[made->a] + term % copies_of(whole, terms, &whole->operands[made->a]));
        }
}

// From 0, as a tally starts, so that no sum is a negative zero.
static void add_terms(Map *map, int term_count, int term_length, Operand *output) {
    const uint8_t lane = map->code[output->value].lane;
    map->code[map->length++] = (Instruction){CODE_CONSTANT, lane};
    for (int term = 0; term < term_count; term++, map->length++)
        map->code[map->length] =
            (Instruction){CODE_ADD, lane, (uint16_t)(map->length - 1), (uint16_t)(output->value + term * term_length)};
    output->value = (int16_t)(map->length - 1);
    output->reduce = REDUCE_NONE;
}

static bk_error *add_unrolled(const Map *whole, Passes *passes) {
    const Terms terms = find_terms(whole);
    Map map = *whole;
    Route routes[MAP_MAX_OPERANDS];
    int firsts[MAP_MAX_OPERANDS + 1] = {0};
    for (int i = 0; i < map_operand_count(whole); i++) {
        firsts[i + 1] = firsts[i] + copies_of(whole, &terms, &whole->operands[i]);
        for (int copy = firsts[i], term = 0; copy < firsts[i + 1]; copy++, term++) {
            routes[copy] = route_to_term(whole, &terms, i, term);
            map.operands[copy] = whole->operands[i];
            map.operands[copy].value = (int16_t)(whole->operands[i].value + term * whole->length);
        }
    }
    map.input_count = firsts[whole->input_count];
    map.output_count = firsts[map_operand_count(whole)] - map.input_count;
    repeat_code(whole, &terms, firsts, &map);
    FOR_OUTPUTS(i, &map) {
        if (map.operands[i].reduce)
            add_terms(&map, terms.count, whole->length, &map.operands[i]);
    }
    for (int axis = 0; axis < map.rank; axis++)
        map.shape[axis] = terms.is_summed[axis] ? 1 : map.shape[axis];
    return passes_add(passes, &map, routes);
}

bk_error *prepare_rewritten(const Job *job, Kernel **kernel) {
    const Map *map = job->maps;
    *kernel = NULL;
    if (job->map_count > 1 || shape_product(map->shape, map->rank) < LEAST_ELEMENTS)
        return NULL;
    if (gains_by_unrolling(map))
        return prepare_passes(job, "map, unrolled", add_unrolled, kernel);
    if (gains_by_expanding(map))
        return prepare_passes(job, "map, expanded", add_expanded, kernel);
    return groups_share_lines(map) ? prepare_passes(job, "map, in two passes", add_halves, kernel) : NULL;
}
