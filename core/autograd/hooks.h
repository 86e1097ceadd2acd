// Functions of the caller's that see a tensor's gradient in each backward pass, and may replace it.
#pragma once

#include "core/autograd/node.h"

typedef struct bk_hook Hook;
extern const ObjectKind hook_kind;

// See bk_tensor_add_hook. The scope holds a reference.
Hook *hook_add(Scope *scope, Tensor *tensor, bk_gradient_hook function, bk_destructor destructor, void *user);
void hook_remove(Hook *hook);

// These take a leaf's `hooks`, or a node's.
bool hooks_exist(const Hook *newest);
// Gives the gradient of that output as the hooks leave it.
Tensor *hooks_run(Scope *scope, Hook *newest, int output, Tensor *grad);
