#include "backends/cpu/map/layout.h"

enum { NO_AXIS = -1, GENERATED_FROM = 256, LARGE_FROM = 32 << 10 };
enum { TRANSPOSED_ROWS = 256, TRANSPOSED_COLUMNS = 64, PERMUTED_STRIDE = 4 };

static int64_t extent(const Map *map, int axis) { return axis == NO_AXIS ? 1 : map->shape[axis]; }

static int64_t stride(const Map *map, int operand, int axis) {
    return extent(map, axis) == 1 || map->operands[operand].kind == OPERAND_SCALAR
               ? 0
               : map->operands[operand].strides[axis];
}

static bool is_reduced(const Map *map, int axis) {
    for (int i = map->input_count; i < map_operand_count(map); i++)
        if (map->operands[i].reduce)
            return extent(map, axis) > 1 && stride(map, i, axis) == 0;
    return false;
}

// Whether several rows can count as one.
static bool can_fold(const Map *map, int row, int column) {
    if (row == NO_AXIS || (is_reduced(map, column) && !is_reduced(map, row)))
        return false;
    for (int i = 0; i < map_operand_count(map); i++) {
        const int64_t step = stride(map, i, row);
        if (!map->operands[i].reduce && step != 0 && step != stride(map, i, column) * extent(map, column))
            return false;
    }
    return true;
}

static bool is_transposed(const Map *map, int operand, int row, int column) {
    return !map->operands[operand].reduce && map->operands[operand].kind == OPERAND_MEMORY &&
           llabs(stride(map, operand, column)) > PERMUTED_STRIDE && stride(map, operand, row) == 1;
}

// Roughly, in cycles for each vector's worth of elements.
static double walk_cost(const Map *map, int row, int column) {
    const double rows = (double)extent(map, row), columns = (double)extent(map, column), vector = WIDEST_VECTOR;
    const bool folds = can_fold(map, row, column);
    const double row_share = vector / columns,
                 lanes_share = (double)round_up(extent(map, column), WIDEST_VECTOR) / columns;
    double cost = 100 * vector / (rows * columns) + (folds ? 0 : 3 * row_share);
    if (is_reduced(map, column) && !is_reduced(map, row))
        cost += 2 * row_share;
    for (int i = 0; i < map_operand_count(map); i++) {
        const int64_t along = stride(map, i, column), down = stride(map, i, row);
        if (map->operands[i].kind != OPERAND_MEMORY || map->operands[i].reduce || along == 0)
            continue;
        const bool continues = down == 0 || down == along * extent(map, column);
        double access = vector;
        if (along == 1)
            access = folds ? 1 : lanes_share;
        else if (along > 0 && along <= PERMUTED_STRIDE)
            access = (double)along * lanes_share;
        else if (down == 1)
            access = MIN(vector, 4 * lanes_share * (double)round_up(extent(map, row), WIDEST_VECTOR) / rows);
        else if (llabs(along) >= WIDEST_VECTOR)
            access *= 3; // a cache line for each element
        cost += (i < map->input_count ? 1 : 1.5) * (access + (continues || down == 1 ? 0 : 2 * row_share));
    }
    return cost;
}

static void choose_axes(const Map *map, Layout *layout) {
    const bool reduces = map_reduces(map);
    layout->row_axis = NO_AXIS;
    layout->column_axis = map->rank - 1;
    double best = walk_cost(map, NO_AXIS, map->rank - 1);
    for (int column = map->rank - 1; column >= 0; column--)
        for (int row = map->rank - 1; row >= NO_AXIS; row--) {
            if (row == column || extent(map, column) == 1 || (row != NO_AXIS && extent(map, row) == 1))
                continue;
            if (reduces && row != NO_AXIS && !is_reduced(map, row) && !is_reduced(map, column))
                continue; // a tally has one axis
            const double cost = walk_cost(map, row, column);
            if (cost < 0.95 * best || (cost <= best && column == layout->column_axis && layout->row_axis == NO_AXIS)) {
                best = cost;
                layout->row_axis = row;
                layout->column_axis = column;
            }
        }
}

void layout_choose(const Map *map, Layout *layout, AccessPattern *access) {
    choose_axes(map, layout);
    const int row = layout->row_axis, column = layout->column_axis;
    layout->rows = extent(map, row);
    layout->columns = extent(map, column);
    layout->reduces_columns = is_reduced(map, column);
    memset(access, 0, sizeof *access);
    access->across = layout->reduces_columns && !is_reduced(map, row);
    access->generate = shape_product(map->shape, map->rank) >= GENERATED_FROM;
    for (int i = 0; i < map_operand_count(map); i++) {
        const int64_t down = stride(map, i, row), along = stride(map, i, column);
        layout->spans[i] = operand_span(&map->operands[i], down, along);
        access->dense_columns[i] = along == 1;
        access->levels[i] = (down ? LEVEL_ROW : 0) | (!along ? 0 : row == NO_AXIS ? LEVEL_ELEMENT : LEVEL_COLUMN);
    }
}

bool groups_share_lines(const Map *map) {
    if (!map_reduces(map) || shape_product(map->shape, map->rank) < LARGE_FROM)
        return false;
    Layout layout;
    choose_axes(map, &layout);
    FOR_OUTPUTS(i, map) {
        for (int axis = 0; axis < map->rank && !map->operands[i].reduce; axis++)
            if (axis != layout.row_axis && axis != layout.column_axis && !is_reduced(map, axis) &&
                stride(map, i, axis) == 1)
                return true;
    }
    return false;
}

// The length of even parts of `total` that are at most `limit`, in whole vectors if that is possible.
static int64_t even_part(int64_t total, int64_t limit) {
    if (total <= limit)
        return total;
    if (limit < WIDEST_VECTOR)
        return limit;
    return round_up(divide_up(total, divide_up(total, limit - limit % WIDEST_VECTOR)), WIDEST_VECTOR);
}

static void cut_panels(const Map *map, int64_t grain, Layout *layout) {
    const Program *program = layout->program;
    const bool across = program->access.across;
    const int64_t most_cells = TALLY_CELLS / MAX(program->planes, 1);
    int64_t widest = MIN(program->max_columns, MAX(grain, WIDEST_VECTOR)), highest = INT64_MAX / 2;
    if (program->planes)
        *(across ? &highest : &widest) = MIN(across ? highest : widest, most_cells);
    for (int i = 0; i < map_operand_count(map); i++)
        if (is_transposed(map, i, layout->row_axis, layout->column_axis)) {
            // A panel of fewer rows would share its cache lines with another thread's.
            const int64_t fitting = MIN(program->max_elements, grain) / MIN(layout->rows, WIDEST_VECTOR);
            widest = MIN(widest, MAX(fitting, WIDEST_VECTOR));
            widest = layout->rows > WIDEST_VECTOR ? MIN(widest, TRANSPOSED_COLUMNS) : widest;
            highest = layout->columns > widest ? MIN(highest, TRANSPOSED_ROWS) : highest;
        }
    layout->panel_columns = even_part(layout->columns, widest);
    const bool folds = layout->panel_columns == layout->columns && can_fold(map, layout->row_axis, layout->column_axis);
    layout->fold = folds ? best_fold(layout->rows, layout->columns, widest) : 1;
    layout->panel_rows = even_part(layout->rows, MIN(highest, MAX(grain / layout->panel_columns, 1)));
    layout->panel_rows = MIN(round_up(layout->panel_rows, layout->fold), layout->rows);
    layout->cells = across ? layout->panel_rows : layout->panel_columns * layout->fold;
    layout->results = across ? layout->panel_rows : layout->reduces_columns ? 1 : layout->panel_columns;
}

static int add_loop(const Map *map, Layout *layout, int axis, int64_t length) {
    Loop *loop = &layout->loops[layout->loop_count];
    loop->count = divide_up(extent(map, axis), length);
    for (int i = 0; i < map_operand_count(map); i++) {
        loop->steps[i] = operand_span(&map->operands[i], stride(map, i, axis) * length, 0).row_step;
        const int level = layout->program->access.levels[i];
        if (i < map->input_count && loop->steps[i] && loop->count > 1 && level <= LEVEL_COLUMN)
            loop->stale |= 1 << level | 1 << LEVEL_COLUMN;
    }
    *(is_reduced(map, axis) ? &layout->group_panels : &layout->groups) *= loop->count;
    return layout->loop_count++;
}

static void add_loops(const Map *map, Layout *layout, bool reduced) {
    const int row = layout->row_axis, column = layout->column_axis;
    for (int axis = 0; axis < map->rank; axis++)
        if (axis != row && axis != column && is_reduced(map, axis) == reduced)
            add_loop(map, layout, axis, 1);
    // Whole rows stream better, but what was computed for some columns should serve all their rows.
    const bool columns_first = layout->program->steps[LEVEL_COLUMN].count > 0;
    if (columns_first && is_reduced(map, column) == reduced)
        layout->column_loop = add_loop(map, layout, column, layout->panel_columns);
    if (is_reduced(map, row) == reduced)
        layout->row_loop = add_loop(map, layout, row, layout->panel_rows);
    if (!columns_first && is_reduced(map, column) == reduced)
        layout->column_loop = add_loop(map, layout, column, layout->panel_columns);
}

void layout_cut(const Map *map, const Program *program, int64_t grain, Layout *layout) {
    layout->program = program;
    cut_panels(map, grain, layout);
    layout->groups = layout->group_panels = 1;
    add_loops(map, layout, false);
    add_loops(map, layout, true);
    for (int i = layout->loop_count - 2; i >= 0; i--)
        layout->loops[i].stale |= layout->loops[i + 1].stale;

    const int64_t wanted = divide_up(shape_product(map->shape, map->rank), grain);
    layout->splits = MIN(divide_up(wanted, layout->groups), layout->group_panels);
    layout->tasks = layout->splits > 1 ? layout->groups * layout->splits : MIN(wanted, layout->groups);
}
