// Finds attention that a function spells out in products and a softmax, and has the fused op compute it instead.
//
// Every call is still captured as it was made. The spotter notes which results are scores or probabilities. When such
// probabilities are multiplied by values, it calls the op `attention` on the original tensors and swaps the result. The
// spelled-out jobs then die in the `dead` pass, unless something else reads them.
#pragma once

#include "core/ops/op.h"

typedef struct Spotter Spotter;

// The observer's calls of the same names. `*spotter` starts as null, and is made when it is first needed.
// `trusts_host` says that no host code will change lent or foreign memory during the capture.
void *spotter_before_call(Scope *scope, Spotter **spotter, const Op *op, Tensors inputs, bool trusts_host);
void spotter_after_call(Scope *scope, void *pending, Attrs attrs, Tensor **result, bool in_place);
void spotter_before_backward(Scope *scope, Spotter *spotter, Tensors sources, bool creates_graph);

// These take a null spotter too. The fused op draws no random key: it repeats that of the spelled-out dropout.
void spotter_note_key(Spotter *spotter, int64_t key);
bool spotter_repeats_key(const Spotter *spotter, int64_t *key);
// Before captured jobs run: lets go of all tensors, so that the spotter makes no temporary into a result.
void spotter_settle(Spotter *spotter);
