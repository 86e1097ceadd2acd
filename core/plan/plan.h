// Plans: captured functions, optimised and replayed. See the bk_plan_* calls.
#pragma once

#include "core/tensor/tensor.h"

typedef struct bk_plan Plan;
typedef struct bk_tape Tape;

extern const ObjectKind plan_kind, tape_kind;

bk_error *plan_new(Plan **plan);

// Gives the tag, or -1. `outputs` has room for `capacity`, and those beyond the results are left alone.
int64_t plan_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **outputs, int capacity);
void plan_forget(Scope *scope, Plan *plan, uint64_t key);

uint64_t plan_new_key(Scope *scope, Plan *plan);
bool plan_has_key(Plan *plan, uint64_t key);
bool plan_may_watch(Plan *plan);
void plan_count_watch(Plan *plan);

Tape *plan_replay_taped(Scope *scope, Plan *plan, uint64_t key, Tensors inputs); // null for a miss
int tape_result_count(const Tape *tape);
void tape_results(Scope *scope, Tape *tape, Tensor **outputs);
void tape_gradients(Scope *scope, Tape *tape, Tensors seeds, Tensors targets, int32_t *reached);

void plan_begin(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **stand_ins);
void plan_end(Scope *scope, int64_t tag, Tensors results, Tensor **outputs);
void plan_cancel(Context *context);

// The rest needs a context in a deferred call, which plan_enter may decline to start.
void plan_enter(Scope *scope, Plan *plan, Tensors inputs);
void plan_vouch(Scope *scope, uint64_t key, Tensors watched);
void plan_doubt(Scope *scope);
const char *plan_obstacle(const Context *context);
// Gives null if the call can be replayed from now on, and else why not.
const char *plan_leave(Scope *scope, int64_t tag, Tensors results);
void plan_abort(Scope *scope);

bk_error *plan_explain(Plan *plan, Text *text);

void plans_notify(uint64_t token);
