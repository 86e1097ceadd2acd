// A log: logged kernel calls as bytes, without addresses and without the values of plain numbers. Two logs with the
// same bytes can be run by the same kernels.
#pragma once

#include "core/launch/submit.h"
#include "core/plan/ir/ir.h"

typedef struct {
    Text bytes;
    ARRAY(Kernel *) externals;
    ARRAY(Value) values; // numbered by first use
    ARRAY(int) ports;    // the slots and results among them, whose memory each run is given
    int call_count, number_count;
    double flops;
} Log;

typedef struct {
    Device *device;
    const char *origin;
    int32_t use_count, read_count;
    int32_t external_bytes, recordable; // the first is 0 for a job
} CallHeader;

typedef struct {
    const Log *log;
    size_t position;
    int calls_read, externals_read;
    bool failed; // for want of memory
    ARRAY(Map) maps;
    ARRAY(Use) uses;

    // The call that was read last.
    CallHeader header;
    Job job;
    Kernel *external;
} LogReader;

// Adds a call, which its uses must follow. Running out of memory shows in `bytes.failed`.
void log_add_call(Log *log, const Submission *submission, const char *origin);
void log_add_use(Log *log, Use use);
// Values come after the last call.
void log_add_value(Log *log, Value value);

bool logs_are_equal(const Log *a, const Log *b);
bool log_copy(const Log *log, Log *copy); // false when out of memory; the copy must be freed even then
void log_free(Log *log);

bool log_read_call(LogReader *reader); // false at the end
void log_reader_free(LogReader *reader);

// What a run is given for one of a log's values.
typedef struct {
    Buffer *buffer;    // a result's may be pending, and then gets its memory from the run
    Storage *storage;  // of a slot, if it is known
    int64_t offset;    // in bytes: what the log's offsets into this value count from
    uint64_t revision; // of the storage, before the logged calls write it
} Port;

// Runs the calls one by one, as they were made. There is a port with a buffer for every value.
void log_interpret(Scope *scope, const Log *log, const Port *ports, const Arg *numbers);
