// Gradients, as the rest of the core sees them.
#pragma once

#include "core/tensor/observer.h"

// Whether a gradient flows to the tensor, whatever the context's mode. Null needs none.
bool needs_grad(const Tensor *tensor);
// Whether a call on these inputs is tracked: the mode is on, and one of them needs a gradient.
bool tracks_gradients(const Scope *scope, Tensors inputs);

bk_error *tensor_set_requires_grad(Tensor *tensor, bool requires_grad);
bk_error *tensor_retain_grad(Tensor *tensor);
const char *tensor_producer(const Tensor *tensor); // null for a leaf
// Makes `tensor` show what `source` shows, keeping its identity. An error during a strict capture.
void tensor_set_data(Scope *scope, Tensor *tensor, Tensor *source);

// The slot `.grad`. A capture sees both of these, so that its replays read and fill the slot too.
Tensor *tensor_grad(Scope *scope, Tensor *tensor); // null if it is empty
void tensor_set_grad(Scope *scope, Tensor *tensor, Tensor *grad);

// `flags` are BK_RETAIN_GRAPH and its kin. `seeds` may be null.
void backward(Scope *scope, Tensors roots, Tensor *const *seeds, int flags);
void gradients(Scope *scope, Tensors roots, Tensor *const *seeds, Tensors sources, int flags, Tensor **grads);
void store_gradients_in(Scope *scope, Tensors roots, Tensor *const *seeds, Tensors sources, int flags,
                        Tensor *const *targets, int32_t *reached);

// Watches leaves during backward(). It starts its owner's struct, and each leaf holds a reference.
struct GradHook {
    Object object;
    void (*ready)(Scope *scope, GradHook *hook, Tensor *leaf); // the leaf's gradient is complete
    void (*finished)(Scope *scope, GradHook *hook);            // once, at the end, if `ready` was called
};
void tensor_set_hook(Tensor *leaf, GradHook *hook);
