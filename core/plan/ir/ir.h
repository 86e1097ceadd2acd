// The intermediate representation of a log, which passes rewrite: steps, which are kernel calls, and the values that
// they use. A step never changes its position in the list: it dies, or is absorbed by another.
#pragma once

#include "core/plan/ir/bound_map.h"
#include "core/tensor/storage.h"

typedef enum {
    ROLE_TEMPORARY, // in the arena
    ROLE_SLOT,      // a storage from outside, which each replay looks up
    ROLE_RESULT,    // handed out, so each replay has its own
    ROLE_DERIVED,   // follows from invariant values alone, and is kept between replays
    ROLE_REMOTE,    // a temporary on another device than the arena's
} Role;

typedef struct {
    int step;
    bool writes;
} Access;

typedef struct {
    Role role;
    Device *device;
    size_t bytes;
    bool invariant;      // rarely changes between replays: a weight in inference, or what is derived from such
    bool resident;       // a slot that is mostly the same storage in every replay
    bool written;        // a slot or a derived value that each replay writes
    bool in_parts;       // a derived value that several hoisted steps write
    bool used_by_runs;   // and not only by hoisted steps and by packing
    bool transient;      // a derived value that is made when it is to be packed, and freed after that
    bool must_be_finite; // a folded weight: if it overflows as `finite_as`, the log is planned again without folding
    DType finite_as;
    ARRAY(Access) accesses;
    size_t offset; // of a temporary, in the arena. Of a slot, its port's offset at capture
} Value;

// Whether a derived value is one runner's alone: each run rewrites it, or deriving it changes it in place.
static inline bool is_private(const Value *value) { return value->written || value->in_parts; }

typedef struct {
    bool alive;
    bool hoisted; // runs only when an invariant value has changed
    Device *device;
    const char *origin; // the op that made the call

    Job job;   // its pointers are set by step_job()
    Use *uses; // a job's views, or an external kernel's Args
    int use_count, read_count;
    BoundMap *maps; // of a JOB_MAP or a JOB_ROW_MAP
    int map_count;
    // Until epilogues are settled, the job's first output is NO_VALUE if it has an epilogue, which then stores it.
    BoundMap *prologues[2], *epilogue;

    Kernel *external;
    bool recordable;
} Step;

typedef struct {
    ARRAY(Value) values;
    ARRAY(Step) steps;                    // a dead step follows each job, as room for an epilogue that is declined
    Device *device;                       // the arena's
    bool avoids_folding, serves_any_size; // see Assumptions
    bk_error *error;                      // the first; the passes stop changing things once there is one
} Ir;

void ir_free(Ir *ir);
void ir_check(Ir *ir, bk_error *error);
int ir_add_value(Ir *ir, Value value); // NO_VALUE on failure
// Takes over what the step points to, and lists its accesses. Its position, or -1 on failure.
int ir_add_step(Ir *ir, Step step);
BoundMap *ir_copy_map(Ir *ir, const BoundMap *bound); // null on failure

// A step's uses, in the order of its Args.
int step_use_count(const Step *step);
Use *step_use(const Step *step, int position, bool *writes);
static inline bool step_is_map(const Step *step) {
    return step->alive && step->map_count == 1 && step->job.kind == JOB_MAP;
}
static inline bool step_is_job(const Step *step) { return step->alive && !step->external && !step->map_count; }

// These keep the values' accesses right: call the first before changing a step's uses, and the second after.
void step_unlink(Ir *ir, int position);
void step_link(Ir *ir, int position);
void add_access(Ir *ir, int number, Access access);
void rename_value(Ir *ir, int from, int to); // in every step that uses it
void step_kill(Ir *ir, int position);
// Makes a dead step a map like step `model`, or gives a map another map.
void step_set_map(Ir *ir, int position, int model, const BoundMap *bound);

Job step_job(const Step *step); // without its maps
// The kernel for a step that is a job or maps, or null if its offers are declined. The caller owns the reference.
Kernel *step_prepare(Ir *ir, const Step *step);
bool step_is_accepted(Ir *ir, const Step *step); // whether the backend takes its prologues and epilogue

bool same_part(const Ir *ir, int step, int other); // on one device, and both hoisted or neither
// Whether some step from `first` up to but not including `last` writes the value, or with `reads_count` touches it.
bool is_accessed(const Ir *ir, int number, int first, int last, bool reads_count);
// Whether the step could run right beside `target` instead, as far as the steps between them go.
bool may_move(const Ir *ir, int position, int target);
// Whether some step from `first` up to but not including `last` writes one of the map's inputs.
bool inputs_change(const Ir *ir, const BoundMap *bound, int first, int last);
// The last step before `position` that writes the value, or with `or_reads`, that touches it. -1 if there is none.
int previous_access(const Ir *ir, int number, int position, bool or_reads);
int sole_writer(const Ir *ir, int number); // -1 unless exactly one access writes it
// Whether what step `writer` stores there matters to anyone but step `except`.
bool is_needed(const Ir *ir, int number, int writer, int except);

// A job's view as the dense (rows, channels) matrix that offers run over. False if it is not one, or takes none.
bool view_as_matrix(const Job *job, int number, int64_t *rows, int64_t *channels);
