// A runner holds what one run of an executable cannot share with other threads: addresses, Args, graphs and derived
// values. It is kept between runs.
#pragma once

#include "base/table.h"
#include "core/plan/schedule/executable.h"

typedef struct SharedValue SharedValue;

typedef struct {
    char *address;
    uint64_t key;        // of an invariant value: a hash that changes whenever its contents do
    uint64_t source;     // of packed weights: the same for all forms that one weight is packed in
    SharedValue *shared; // holds a derived value that other runners may use too
    Buffer *buffer;      // holds a remote or private derived value, or a result of the last run
} Location;

typedef struct {
    uint64_t key;
    bool changed; // since the run before
} Observation;

typedef struct {
    Object object;
    Executable *executable;
    Location *locations;       // for each value
    Observation *observations; // for each of the executable's watched inputs
    GraphStep *launches;       // for each action
    Graph **graphs;            // on the first action of a run that is launched as one
    int *changed;
    Arg *args;          // for each use
    const void *arena;  // where it was at the last run
    bool derived;       // the derived values are up to date
    bool has_derived;   // at some time
    bool holds_twice;   // see runner_drop_originals()
    int stale_runs;     // how many runs in a row had to derive them again
    int unchanged_runs; // how many runs in a row saw no change in the inputs that are assumed to vary
} Runner;

Runner *runner_new(Scope *scope, Executable *executable); // the caller owns it; null if the scope fails

// Gives an address to every value but the derived ones, and those that only they are made from.
void runner_place(Scope *scope, Runner *runner, const Log *log, const Port *ports, char *arena);
void runner_place_port(Scope *scope, Runner *runner, int number, const Port *ports);
// A result is spare once only the runner holds it. The next run reuses its address, which saves patching a graph.
bool runner_has_spare_results(const Runner *runner, const Log *log);
void runner_drop_spare_results(Runner *runner);

// Points an action's launch at the values' addresses, and tells whether any of its Args changed.
bool runner_bind(Runner *runner, int number, const Arg *numbers);
bk_error *runner_run_action(Runner *runner, int number, const Arg *numbers);
bk_error *runner_run(Runner *runner, const Arg *numbers);

// ---- In derive.c ----

// Looks at the watched inputs, and tells whether the derived values are out of date.
bool runner_observe(Runner *runner, const Log *log, const Port *ports, const Arg *numbers);
// False if folding gave a value that is not finite, so that it would change results.
bool runner_derive(Scope *scope, Runner *runner, const Port *ports, const Arg *numbers);
// Tries again to drop the originals of packed weights that other threads were using.
void runner_drop_originals(Runner *runner, const Port *ports);
// After a run that updated weights together with their casts: those casts are not stale.
void runner_observe_updates(Runner *runner, const Log *log, const Port *ports);

// The derived values of several runners, each counted once. A "form" is one way to pack a weight.
typedef struct {
    Table seen;
    size_t first_bytes, spare_bytes; // the second are weights that an earlier runner has packed in another form
} FormCount;

void runner_count_forms(const Runner *runner, FormCount *count);

// ---- In shared.c: derived values by key, for as long as some runner holds them ----

SharedValue *shared_find(uint64_t key);
// Takes over the buffer, and drops it if another thread was first. Null when out of memory.
SharedValue *shared_publish(uint64_t key, Buffer *buffer);
Buffer *shared_buffer(const SharedValue *value);
void shared_release(SharedValue *value);
