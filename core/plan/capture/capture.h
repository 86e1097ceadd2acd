// What the rest of the core tells a capture. Each of these does nothing unless the scope's context is capturing.
//
// A strict capture (bk_plan_begin) runs nothing until its end, and refuses what a replay cannot do. A deferred call
// (bk_plan_enter) allows everything: it runs what it has recorded whenever values are needed.
#pragma once

#include "core/launch/submit.h"

// Changes with state of the library's own that a replay depends on, such as a layer's mode.
typedef struct {
    Object object;
    _Atomic uint64_t value;
} Version;

Version *version_new(Scope *scope); // the caller owns it; null if the scope fails
// A switch that is flipped back brings the old version back, and so its replays.
static inline void version_flip(Version *version) { version->value ^= 1; }
static inline void version_advance(Version *version) { version->value += 2; }
void capture_depends_on(Scope *scope, Version *version);

bool capture_is_strict(const Context *context);
bool capture_records_into(const Capture *capture, const Segment *segment);

// The function does something that a replay would not repeat, named as in "reads a tensor's values". That fails a
// strict capture, and keeps a deferred call from being replayed. True if the scope has not failed.
bool capture_permits(Scope *scope, const char *action);
// The same, and then runs what has been recorded.
bool capture_split(Scope *scope, const char *action);
// The same, and calls then run at once until the scope closes.
bool capture_interrupt(Scope *scope, const char *action);
// Splits only if recorded calls use the tensor's memory.
bool capture_split_for(Scope *scope, const Tensor *tensor, const char *action);

// The stamp of a new handle, which tells whether a capture made it, or else which captures had begun by then.
uint64_t capture_birth(const Scope *scope);

// The function used this handle. If it is older than the capture, replays look it up and check it.
void capture_touch(Scope *scope, const Tensor *tensor);

void capture_adopt(Scope *scope, Buffer *pending);
// A kernel is about to use the tensor's buffer. Unlike the rest, this acts without a capture too: it gets a buffer that
// is pending in another context its values.
void capture_use(Scope *scope, const Tensor *tensor, Buffer *buffer);
// A strict capture is about to swap this buffer of a storage from outside for a pending one.
void capture_keep_original(Scope *scope, Storage *storage, Buffer *buffer);
// Whether the storage's buffer must stay as it is: it is pending, or a recorded call has used it.
bool capture_has_used(const Scope *scope, Storage *storage);

void capture_record(Scope *scope, const Submission *submission);
int64_t capture_draw(Scope *scope); // the next random key

// Called before the slot `.grad` is read or set, and before a handle takes other data.
void capture_grad_access(Scope *scope, Tensor *tensor, bool sets);
bool capture_data_change(Scope *scope, Tensor *tensor);
// Whether the node with this sequence number was made before the capture began.
bool capture_follows(const Scope *scope, uint64_t sequence);

CallStamp capture_stamp(const Scope *scope);
// Both need a context that is not otherwise capturing. The second also acts when the scope has failed.
// With `trusts_host`, no host code runs between the two, so the caller's memory is read and written in place.
void capture_begin_backward(Scope *scope, RoutineCache *routines, bool trusts_host);
void capture_end_backward(Scope *scope);

// Drops what has not run, as for a context that is released in the middle of a capture.
void capture_discard(Capture *capture);
