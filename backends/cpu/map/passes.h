// A map that runs as other maps, one after the other.
#pragma once

#include "backends/cpu/cpu.h"

enum { IN_WORKSPACE = -1 };

// Where a pass finds an operand: `offset` further than the whole map's Arg, or than the start of the workspace.
typedef struct {
    int operand;
    int64_t offset;
} Route;

typedef struct Passes Passes;
typedef bk_error *(*AddPasses)(const Map *whole, Passes *passes);

// `add` is given the job's one map.
bk_error *prepare_passes(const Job *job, const char *algorithm, AddPasses add, Kernel **kernel);

// Merges the map's axes where it can. There is a route for each operand.
bk_error *passes_add(Passes *passes, const Map *map, const Route *routes);

// Room for what one pass hands to a later one.
Route passes_reserve(Passes *passes, size_t bytes);
