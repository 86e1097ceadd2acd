// A recording: the op calls of a forward pass. They are captured, not run, so the pass changes nothing, and it cannot
// read a value on the host unseen.
#pragma once

#include "base/table.h"
#include "core/ops/op.h"
#include "core/tensor/dict.h"

enum { NOTHING = -1 };

// What a tensor held between two changes.
typedef struct {
    Spec spec;
    Tensor *handle;   // with a reference
    Tensor *constant; // what it holds, if it is a plain number or comes from outside. With a reference
    uint64_t version; // of its storage
    int call;         // that made it, or NOTHING
    int view_call;    // that made the handle a view of its first input, or NOTHING
} NotedValue;

typedef struct {
    const Op *op;
    Attrs attrs;    // resolved
    DType promoted; // of the inputs
    int *inputs;    // numbers of values, or NOTHING. There is room for all of the op's
    int *outputs;
    int input_count, output_count;
    // The call stands for a change in place through the view that `op` made: its output is input 0 with input 1
    // stored in that view.
    bool stores;
} NotedCall;

typedef struct {
    const char *name;
    int value;
} NotedPort;

typedef ARRAY(NotedPort) NotedPorts;

typedef struct bk_recording Recording;

struct bk_recording {
    Recorder recorder;
    Scope memory;
    ARRAY(NotedValue) values;
    ARRAY(NotedCall) calls;
    NotedPorts inputs, outputs;
    Table current;  // the latest value of each handle
    Table storages; // the first value on each storage
};

extern const ObjectKind recording_kind;

void recording_begin(Scope *scope, const Dict *inputs);
// The scope owns the result. With null `outputs` there is none.
Recording *recording_end(Scope *scope, const Dict *outputs);
