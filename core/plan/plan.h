// Plans: captured functions, optimised and replayed. See the bk_plan_* calls.
#pragma once

#include "core/tensor/tensor.h"

typedef struct bk_plan Plan;

extern const ObjectKind plan_kind;

bk_error *plan_new(Plan **plan);

// Gives the tag, or -1. `outputs` has room for `capacity`, and those beyond the results are left alone.
int64_t plan_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **outputs, int capacity);

void plan_begin(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **stand_ins);
void plan_end(Scope *scope, int64_t tag, Tensors results, Tensor **outputs);
void plan_cancel(Context *context);

bk_error *plan_explain(Plan *plan, Text *text);

void plans_notify(uint64_t token);
