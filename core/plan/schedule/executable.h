// Optimised IR, ready to run: its kernels, and where each value lies. Once it is built, threads share it.
#pragma once

#include "core/plan/ir/log.h"

// One kernel call of an executable.
typedef struct {
    Kernel *kernel;
    Device *device;
    const char *origin;
    int first_use, use_count;
    int workspace, packed; // values, or NO_VALUE
    bool external, recordable;
    bool may_fault;   // it is hoisted, and may find an index out of range
    bool on_the_side; // its result is not needed soon, so on a GPU it may overlap later actions

    JobKind kind;                         // of its first step
    uint64_t recipe;                      // a hash of how it derives its outputs, or packs its weights
    int weights[MAX_CHAIN], weight_count; // which of its uses it packs
    size_t dense_weight_bytes;            // of the last of those: see dense_bytes()
    int packed_by; // of a hoisted action whose results are transient: the action that they are for. Otherwise -1

    int graph_count; // on the first action of a run that is launched as one: the length of that run
    int first_wait, wait_count;

    // For explain().
    char *text;
    DType dtype;
    JobModes modes;
    double flops, bytes;
    _Atomic double best_seconds;
} Action;

typedef struct {
    Use use;
    bool writes;
} ActionUse;

// What planning assumed of a log's inputs, which are its values and then its numbers. Runs check it, and plan again.
typedef struct {
    bool *varies;     // for each input: it changes too often for anything to be derived from it
    int *first_equal; // for each number: the first that has always been equal to it
    bool has_varying;
    bool avoids_folding;  // folded weights were not finite
    bool serves_any_size; // the function sees many sizes, so weights are packed in a form that all can share
    int retry_after;      // after this many runs without a change, the varying inputs count as invariant again
} Assumptions;

typedef struct {
    Object object;
    Device *device;
    Assumptions assumptions;
    ARRAY(Value) values; // without their accesses
    ARRAY(Action) actions;
    ARRAY(ActionUse) uses;
    ARRAY(int) waits;   // the earlier actions that each must wait for
    ARRAY(int) watched; // the inputs that derived values come from, and those that are assumed to vary
    int hoisted_count;  // the first actions, which run only when such an input has changed
    size_t arena_bytes;
} Executable;

// In lower.c. Numbers count as one only if they did before and are equal in `numbers` too. The scope owns the result.
Executable *executable_from_log(Scope *scope, const Log *log, const Arg *numbers, const Assumptions *assumptions);

Executable *executable_build(Scope *scope, Ir *ir); // the scope owns it

// The steps that one kernel runs: several if the backend takes them as a chain.
typedef struct {
    Kernel *kernel; // null on failure, or if the step's offers are declined
    int positions[MAX_CHAIN], count;
    int passed[MAX_CHAIN]; // the value that each hands to the next, or NO_VALUE
} StepGroup;

// The parts of executable_build().
StepGroup group_from(Ir *ir, int position); // the caller owns the kernel
bk_error *lay_out_arena(Executable *executable, const Ir *ir, const int *step_of_action);
bk_error *find_sources_of_packing(Executable *executable);
bk_error *order_actions(Executable *executable);
void describe_step(const Step *step, Action *action, Text *text);

// Appends a table of the actions.
bk_error *executable_explain(Executable *executable, int number_count, Text *text);
