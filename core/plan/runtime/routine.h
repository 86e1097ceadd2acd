// A routine is a log that has been planned. Each compiled function keeps its routines, and the memory that they run
// in, in a cache that threads share.
#pragma once

#include "core/plan/ir/log.h"

typedef struct Routine Routine;
typedef struct RoutineCache RoutineCache;

// How a flush runs its log. A routine cache may still decline to plan sizes that do not recur.
typedef enum { INTERPRET, PLAN_IF_LARGE, PLAN, PLAN_EVEN_IF_EMPTY } Effort;

// The call of a compiled function that a log comes from.
typedef struct {
    Spec *inputs;
    int input_count;
    bool is_backward;   // it is the backward pass through an earlier call
    bool needs_routine; // it can run only as a routine
    bool was_counted;   // among the captures that explain() reports
} Invocation;

RoutineCache *routine_cache_new(void); // null when out of memory

// Whether a call with these inputs is likely to get a routine. If not, it is fastest to run it eagerly.
bool is_worth_capturing(RoutineCache *cache, const Invocation *call);

// The scope owns the routine. A new one copies the log. Null if planning it is not likely to pay, or on failure.
Routine *routine_for(Scope *scope, RoutineCache *cache, const Log *log, const Arg *numbers, Invocation *call);
const Log *routine_log(const Routine *routine);

// `ports` has one for each of the log's values.
void routine_run(Scope *scope, RoutineCache *cache, Routine *routine, const Port *ports, const Arg *numbers);
// After a run: counts its writes, and if it went well, declares that the results have values.
void settle_ports(const Log *log, const Port *ports, bool succeeded);

bk_error *routines_explain(RoutineCache *cache, Text *text);
