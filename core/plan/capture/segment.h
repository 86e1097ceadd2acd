// A segment: the kernel calls that a context has logged and not yet run, with the memory that they use.
#pragma once

#include "base/table.h"
#include "core/plan/runtime/routine.h"

// How often a storage is expected to change between calls. Only speed depends on it.
typedef enum { CHANGES_OFTEN, CHANGES_IN_TRAINING, CHANGES_RARELY } ChangeRate;

// A buffer that the segment keeps alive until it is flushed.
typedef struct {
    Port port; // holds its buffer and its storage
    int value; // in the log, or NO_VALUE until a call uses it
    ChangeRate change_rate;
    bool written;
    // If the host can write it: its latest snapshot, which has its bytes from `low` to `high`, `shift` further on.
    int snapshot;
    int64_t low, high, shift;
} LoggedBuffer;

typedef struct {
    Promise promise;
    Mutex mutex; // another thread that needs a pending buffer flushes the segment
    bool strict; // it runs only as a whole
    RoutineCache *routines;
    Invocation call;
    bool trusts_host;      // until the first flush, no host code will touch lent or foreign memory
    bool shares_with_host; // logged calls use such memory in place, without a snapshot
    bool has_aliases;      // some of it is written through one buffer and used through another
    bool trains, was_flushed;
    bk_error *error; // of a flush by another thread

    Log log;
    ARRAY(Arg) numbers;
    ARRAY(int) keys; // which of the numbers are random keys
    ARRAY(LoggedBuffer) buffers;
    ARRAY(int) used; // for each value of the log, its position in `buffers`
    Table by_buffer; // likewise for each buffer
    size_t snapshot_bytes;
} Segment;

Segment *segment_new(Scope *scope, RoutineCache *routines, Tensors inputs); // the scope owns it
// Drops what is logged. Pending buffers then stay without values.
void segment_close(Segment *segment);

void segment_adopt(Scope *scope, Segment *segment, Buffer *pending);
// A call is about to use this buffer. False if it is pending, but not in this segment.
bool segment_hold(Scope *scope, Segment *segment, Buffer *buffer, Storage *storage, ChangeRate change_rate);
const LoggedBuffer *segment_find(const Segment *segment, const Buffer *buffer); // null if it is not held
bool segment_uses(Segment *segment, const Buffer *buffer);
void segment_log_call(Scope *scope, Segment *segment, const Submission *submission);

// Runs what has been logged, even if the scope has failed. Pending buffers that others still hold get their values.
void segment_flush(Scope *scope, Segment *segment, Effort effort);

// Called between planning and running, under the segment's lock. `routine` is null if the log will be interpreted.
typedef void (*FlushHook)(Scope *scope, Routine *routine, const Port *ports, void *user);
void segment_flush_with(Scope *scope, Segment *segment, Effort effort, FlushHook hook, void *user);
// Ends the log by describing its values. The scope owns the ports, one for each value. Null if the scope fails.
Port *segment_seal(Scope *scope, Segment *segment);

// In snapshot.c. Makes a binding that reads memory which the host can write read a copy. False if it cannot.
bool bind_snapshot(Scope *scope, Segment *segment, const Submission *submission, int position, Binding *binding);
int segment_buffer(Scope *scope, Segment *segment, Buffer *buffer); // held from now on; -1 if the scope fails
