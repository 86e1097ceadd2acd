// How one map's index space is walked.
//
// Two axes are the rows and columns of blocks. They are cut into *panels*, and a nest of loops over the cuts and the
// other axes numbers the panels. The loops that reductions run over are innermost, so the panels that feed the same
// results are consecutive: a *group*.
#pragma once

#include "backends/cpu/map/program.h"

enum { TALLY_CELLS = 4096 }; // what a task keeps on its stack

typedef struct {
    int64_t count;
    uint8_t stale;                   // a bit for each level to compute again when this loop or an inner one moves
    int64_t steps[MAP_MAX_OPERANDS]; // as in a Span
} Loop;

typedef struct {
    const Program *program;
    int row_axis, column_axis; // the row axis is -1 if blocks have one row
    int64_t rows, columns, panel_rows, panel_columns, fold;
    Span spans[MAP_MAX_OPERANDS]; // the steps only
    Loop loops[MAX_RANK + 1];
    int loop_count, row_loop, column_loop;
    int64_t groups, group_panels;
    int64_t cells, results; // a group's tally has `cells`, which unfold to `results`
    bool reduces_columns;

    int64_t tasks, first_task;
    int64_t splits; // how many tasks share a group, each with a tally of its own in the workspace
} Layout;

// Picks the block's axes, and says what that means for compiling.
void layout_choose(const Map *map, Layout *layout, AccessPattern *access);

// Whether the groups of a large map would each store a part of the same cache lines, in passes of their own.
bool groups_share_lines(const Map *map);

// Cuts the panels and the tasks, with about `grain` elements in each task.
void layout_cut(const Map *map, const Program *program, int64_t grain, Layout *layout);
