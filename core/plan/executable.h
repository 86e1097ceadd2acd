// An optimised trace, ready to run: kernels, their Args, and where each value lies.
#pragma once

#include "core/plan/trace.h"

typedef enum { PART_STEADY, PART_FORWARD, PART_BACKWARD, PART_COUNT } Part;

typedef struct {
    Kernel *kernel;
    Device *device;
    const char *origin;
    int first_use, use_count;
    int workspace, packed; // values, or NO_VALUE
    bool external, recordable;
    bool on_the_side; // nothing waits for it soon

    Graph *graph;    // on the first action of a run that is launched as one
    int graph_count; // the length of that run, or 0

    // For explain().
    char *text;
    DType dtype;
    JobModes modes;
    double flops, bytes, best_seconds;
} Action;

typedef struct {
    Use use;
    bool writes;
} ActionUse;

typedef struct {
    Device *device;
    ARRAY(Value) values; // without their accesses
    ARRAY(Action) actions;
    ARRAY(ActionUse) uses;
    int parts[PART_COUNT + 1]; // where the actions of each start
    size_t arena_bytes, saved_bytes;
    double flops[PART_COUNT];

    GraphStep *launches; // one for each action
    Arg *args;           // one for each use
    int *changed;
    ARRAY(int) waits; // what the launches' `after` point into
} Executable;

// Copies the trace's values. On failure the executable must still be freed.
bk_error *executable_build(Trace *trace, Executable *executable);
void executable_free(Executable *executable);

// `addresses` has one for each value that the part uses. Running the steady part also packs weights.
bk_error *executable_run(Executable *executable, Part part, char *const *addresses, const int64_t *keys);
// Points an action's launch at these addresses, and tells whether any of its Args changed.
bool executable_bind(Executable *executable, int action, char *const *addresses, const int64_t *keys);
// Needed when the arena has moved.
void executable_forget_graphs(Executable *executable);

// The steps that one kernel runs: several if the backend takes them as a chain.
typedef struct {
    Kernel *kernel; // null on failure, or if the step's offers are declined
    int positions[MAX_CHAIN], count;
    int passed[MAX_CHAIN]; // the value that each hands to the next, or NO_VALUE
} Chain;

// The steps of building.
Chain chain_from(Trace *trace, int position); // the caller owns the kernel
bk_error *lay_out_arena(Executable *executable, const Trace *trace, const int *step_of_action);
bk_error *order_actions(Executable *executable);
void describe_step(const Step *step, Action *action, Text *text);

// Appends a table of the actions.
bk_error *executable_explain(Executable *executable, Text *text);
