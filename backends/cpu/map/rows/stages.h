// Splitting a row map into ordinary maps, which run one after the other on a block of rows.
#pragma once

#include "backends/map.h"

// An operand of a stage lies in a "place". The row map's operands are the first places. The rest are dense scratch
// memory, for the values that one stage hands to later ones.
enum { MAX_PLACES = MAP_MAX_OPERANDS, MAX_STAGES = MAP_MAX_OPERANDS + 1 };

typedef struct {
    Map map;
    uint8_t places[MAP_MAX_OPERANDS];
} RowStage;

typedef struct {
    int count, place_count;
    Operand places[MAX_PLACES];
    RowStage items[MAX_STAGES];
} RowStages;

// `map` has rank 2 and no rotated operands. Only the last stages store its outputs, so it may run in place.
void split_row_map(const Map *map, RowStages *stages);
