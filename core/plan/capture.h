// What the rest of the core tells a capture. Each of these does nothing unless the scope's context is capturing.
#pragma once

#include "core/launch/submit.h"

// The stamp of a new handle, which tells whether a capture made it, or else which captures had begun by then.
uint64_t capture_birth(const Scope *scope);

// The function used this handle. If it is older than the capture, replays look it up and check it.
void capture_witness(Scope *scope, const Tensor *tensor);

void capture_adopt(Scope *scope, Buffer *pending);
bool capture_owns(const Scope *scope, const Buffer *pending);
// Whether the storage's buffer must stay as it is: it is pending, or a recorded step may have used it.
bool capture_has_used(const Scope *scope, Storage *storage);

void capture_record(Scope *scope, const Submission *submission);
int64_t capture_draw(Scope *scope); // the number of the next random key

// Called before the slot `.grad` is read or set.
void capture_grad_access(Scope *scope, Tensor *tensor, bool sets);
// Whether the node with this sequence number was made before the capture began.
bool capture_follows(const Scope *scope, uint64_t sequence);

// For a context that is released in the middle of a capture.
void capture_discard(Capture *capture);
