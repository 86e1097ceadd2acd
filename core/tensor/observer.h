// The one way in which a lower floor tells a higher one what happens. While a context has an observer, its kernel calls
// are captured instead of run. core/plan supplies it. Without one, each call below costs a test for null.
//
// A strict capture (bk_plan_begin) runs nothing until its end, and refuses what a replay cannot do. A deferred call
// (bk_plan_enter) allows everything: it runs what it has captured whenever values are needed.
#pragma once

#include "core/tensor/tensor.h"

// Passed through, and never looked into on this floor.
struct Attrs;
struct Op;
struct Submission;

// Autograd nodes carry the stamp of the compiled call that made them, so that their backward pass is planned too.
typedef struct {
    Object *routines; // null for an eager call
    uint64_t call;
    // Gives the context an observer, until its `finish`. With `trusts_host`, no host code runs in between, so the
    // caller's memory is read and written in place.
    void (*begin_backward)(Scope *scope, Object *routines, bool trusts_host);
} CallStamp;

// Called only on the context's own observer, and but for `finish` and `has_used`, while the scope has not failed.
typedef struct {
    // Runs what has been captured, and removes the observer of a backward pass.
    void (*finish)(Scope *scope);
    // The call does something that a replay would not repeat. See capture_permits().
    void (*obstacle)(Scope *scope, const char *action);
    void (*flush)(Scope *scope);

    void (*touch)(Scope *scope, const Tensor *tensor);
    void (*access_grad)(Scope *scope, Tensor *tensor, bool sets); // before the slot `.grad` is read or set
    void (*replace_data)(Scope *scope, Tensor *tensor);           // before the handle takes other data
    int64_t (*draw)(Scope *scope);                                // the next random key

    void (*adopt)(Scope *scope, Buffer *pending);
    // A kernel is about to use the tensor's buffer. False if that is pending, but not in this capture.
    bool (*use)(Scope *scope, const Tensor *tensor, Buffer *buffer);
    bool (*has_used)(const Scope *scope, const Buffer *buffer);
    // A strict capture is about to swap this buffer of a storage from outside for a pending one.
    void (*keep_original)(Scope *scope, Storage *storage, Buffer *buffer);
    void (*submit)(Scope *scope, const struct Submission *submission);

    // Around an op call. Unless the first gives null, the second takes what it gave, even if the scope has failed
    // since. It may replace a new result by one with the same values and gradients.
    void *(*before_call)(Scope *scope, const struct Op *op, Tensors inputs);
    void (*after_call)(Scope *scope, void *pending, struct Attrs attrs, Tensor **result, bool in_place);
    void (*before_backward)(Scope *scope, Tensors sources, bool creates_graph);
} ObserverCalls;

// Hears of whole op calls, as an export must. It starts its owner's struct.
typedef struct {
    Object object;
    // Around each call that is not part of another op. The first gives what the second takes, or -1.
    int (*open_call)(Scope *scope, const struct Op *op, Tensors inputs);
    void (*close_call)(Scope *scope, int call, struct Attrs attrs, Tensors outputs, bool in_place);
    // The values that the inputs of an open call have in the example, which a trace does not otherwise compute.
    Tensors (*example_inputs)(Scope *scope, int call);
    // `copy` starts with the values of `constant`, which came from the host.
    void (*add_constant)(Scope *scope, Tensor *copy, Tensor *constant);
} Tracer;

// It starts its owner's struct. Releasing it drops what has not run.
struct Observer {
    Object object;
    const ObserverCalls *calls;
    bool strict;
    CallStamp stamp;        // `stamp.call` is also the birth of the handles that are made meanwhile
    uint64_t first_node;    // the sequence number of the first autograd node that is made meanwhile
    const Promise *promise; // that of the pending buffers which it makes
    Tracer *tracer;         // null unless op calls are traced too. With a reference
};

// Null once the scope has failed.
static inline Observer *observer_of(const Scope *scope) { return scope->error ? NULL : scope->context->observer; }

// Null unless the call that is about to be made is to be traced.
static inline Tracer *tracer_of(const Scope *scope) {
    return scope->context->observer && !scope->error && !scope->inside_op ? scope->context->observer->tracer : NULL;
}

static inline bool capture_is_strict(const Context *context) { return context->observer && context->observer->strict; }

// Between these two, calls run at once even during a capture: for state that must be made only once.
static inline Observer *capture_pause(Scope *scope) {
    Observer *observer = scope->context->observer;
    scope->context->observer = NULL;
    return observer;
}
static inline void capture_resume(Scope *scope, Observer *paused) { scope->context->observer = paused; }

// The function used this handle. If it is older than the capture, replays look it up and check it.
static inline void capture_touch(Scope *scope, const Tensor *tensor) {
    if (observer_of(scope))
        scope->context->observer->calls->touch(scope, tensor);
}

// The function does something that a replay would not repeat, named as in "reads a tensor's values". That fails a
// strict capture, and keeps a deferred call from being replayed. True if the scope has not failed.
bool capture_permits(Scope *scope, const char *action);
// The same, and then runs what has been captured.
bool capture_split(Scope *scope, const char *action);
// The same, and calls then run at once until the scope closes.
bool capture_interrupt(Scope *scope, const char *action);
// Splits only if captured calls use the tensor's memory.
bool capture_split_for(Scope *scope, const Tensor *tensor, const char *action);

// Whether the storage's buffer must stay as it is: it is pending, or a captured call has used it.
bool capture_has_used(const Scope *scope, Storage *storage);

uint64_t capture_next_serial(void); // for CallStamp.call
// The stamp of a new handle, which tells whether a capture made it, or else which captures had begun by then.
uint64_t capture_birth(const Scope *scope);
// Whether the handle was made after the capture began but not by it: while it was paused, or by another thread.
bool born_beside(const Observer *observer, const Tensor *tensor);
