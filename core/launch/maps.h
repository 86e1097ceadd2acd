// Building maps and putting them in the form that backends expect.
#pragma once

#include "backends/map.h"

// Appends the instruction unless the map has its twin. Gives its position, or -1 if the map is full or an
// argument is -1.
int map_emit(Map *map, int code, DType lane, int a, int b, int c, double constant);

// Drops axes of extent 1, sorts the rest by stride and merges neighbours.
void map_normalize(Map *map);

// Whether two maps may share a job.
bool maps_are_alike(const Map *a, const Map *b);
