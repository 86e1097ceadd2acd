// What the core asks of a backend. Every function may be called from several threads at once.
#pragma once

#include "backends/job.h"
#include "base/text.h"

typedef struct bk_device Device;
typedef struct Kernel Kernel;
typedef struct Graph Graph;

typedef struct {
    const Arg *args;
    void *workspace;    // Kernel.workspace_bytes of scratch, aligned to 64 bytes or more
    const void *packed; // what Kernel.pack made, if `packed_bytes` is not 0
    void *stream;       // null for the device's own queue; set by a backend that records a graph
} Launch;

// A job with its algorithm chosen. It starts the backend's own struct, keeps no pointer into the Job, and can run
// on several threads at once. The core caches kernels, and releases them through `object`.
struct Kernel {
    Object object;
    // Allocates nothing. An index fault is an error at once on a CPU, and at the next wait on a GPU.
    bk_error *(*run)(const Kernel *kernel, const Launch *launch);
    // Only with Job.constant_weights: the core calls this again whenever the weights have changed. Kernels with
    // equal `packing` share the packed form of one view.
    bk_error *(*pack)(const Kernel *kernel, const void *weights, void *packed);
    bk_error *(*pack_chain)(const Kernel *kernel, const Arg *args, void *packed); // a chain has this instead
    // May be null. Undoes `pack` bit for bit, so that the core need not keep the weights. It needs `packed_suffices`.
    void (*unpack)(const Kernel *kernel, const void *packed, void *weights);
    bool packed_suffices; // `run` reads only the packed form, so the weights' Arg may be null
    size_t workspace_bytes, packed_bytes;
    uint64_t packing;
    char algorithm[64]; // for explain()
};

typedef struct {
    const Kernel *kernel;
    Launch launch;
    int arg_count;
    const int *after; // the earlier steps that must finish first
    int after_count;
} GraphStep;

typedef struct {
    int64_t in_use, peak, reserved;
} MemoryUse;

typedef enum { QUEUE_FIRST, STREAM_FIRST } Precedence;

// Measured, not read from a data sheet.
typedef struct {
    double flops_per_second, bytes_per_second;
} Peaks;

typedef struct {
    const char *version; // BK_VERSION: a plug-in must match the library exactly
    const char *name;

    // Traits. The core asks these, and never which backend it has.
    bool host_memory; // addresses can be read and written directly, and kernels have finished when `run` returns
    bool is_gpu;      // it has `stream`, `order` and `has_fault`, and takes the GPU's autocast mode and foreign kernels
    bool records_graphs;   // it has `graph_new`, `graph_launch` and `graph_free`
    bool lends_scalars;    // its 0-d tensors may meet the tensors of any device in one op
    bool fuses_epilogues;  // one that it accepts runs on results in cache, and never as a pass of its own
    bool integer_kernels;  // it takes integer products and pools bytes. Otherwise the core does those in floats
    bool converts_results; // it may be offered an epilogue whose output 0 has another type than its input 0
    int round_trip_cost;   // of storing an element and loading it again, in additions
    int most_repeats;      // a depthwise layer with up to this many outputs for each input runs on a repeated input
    int longest_row;       // of a JOB_ROW_MAP; 0 if it takes none

    // The same immortal device each time. Its error says what is missing, where it was looked for, and the cure.
    bk_error *(*open)(int index, Device **device);
    // For a GPU: whether `open` should work once the device is free, found without taking it.
    bk_error *(*probe)(int index, Text *description, bool *is_open);
    int (*device_count)(void);
    void (*describe)(Device *device, Text *description);

    // Ordered with the queue: freed memory may be handed out again at once. Aligned to 64 bytes or more.
    bk_error *(*allocate)(Device *device, size_t bytes, void **memory);
    void (*deallocate)(Device *device, void *memory, size_t bytes);
    MemoryUse (*memory_use)(Device *device, bool reset_peak);
    void (*trim)(Device *device);

    // The host's memory may be reused as soon as either returns. A download also reports faults.
    bk_error *(*upload)(Device *device, void *to, const void *from, size_t bytes);
    bk_error *(*download)(Device *device, void *to, const void *from, size_t bytes);
    bk_error *(*synchronize)(Device *device);

    // Leaves `*kernel` null to decline a job's prologue or epilogue. A job without offers is never declined.
    bk_error *(*prepare)(Device *device, const Job *job, Kernel **kernel);
    // May be null. Whether `prepare` would take the job's offers, found without its slow parts. A plan asks this of all
    // its jobs before it prepares any, so that their kernels can compile meanwhile.
    bk_error *(*accepts)(Device *device, const Job *job, bool *accepted);
    // May be null. Input 0 of each job is the first output of the one before, which nothing else reads, and the jobs
    // share no other memory that one of them writes. Makes one kernel for the first `*taken`, or none. Its Args are
    // those of these jobs in order, with null for the tensors that pass between them.
    bk_error *(*prepare_chain)(Device *device, const Job *jobs, int count, int *taken, Kernel **kernel);
    bk_error *(*measure_peaks)(Device *device, DType dtype, const JobModes *modes, Peaks *peaks); // may be null

    // May be null. Stands in for Kernel.run, and may keep the launch waiting on the host, in order, for a compiler.
    bk_error *(*run)(Device *device, const Kernel *kernel, const Launch *launch, int arg_count);
    // With `run`: another library can reach the device's memory, so no launch may wait on the host any more.
    bk_error *(*share_memory)(Device *device);

    // The rest is null unless a trait promises it.
    bool (*has_fault)(Device *device); // whether `synchronize` would report one; it does not wait
    // The queue's stream, with the device made current on this thread, for other libraries to enqueue work.
    bk_error *(*stream)(Device *device, void **stream);
    // Later work on one of the two waits for what the other holds now. A null stream is the default one.
    bk_error *(*order)(Device *device, void *stream, Precedence precedence);
    // Records steps, without running them, to be replayed as one launch.
    bk_error *(*graph_new)(Device *device, const GraphStep *steps, int count, Graph **graph);
    // `changed` lists the steps whose Args differ from the last launch's.
    bk_error *(*graph_launch)(Graph *graph, const GraphStep *steps, const int *changed, int changed_count);
    void (*graph_free)(Graph *graph);
} Backend;

// Starts the backend's own struct. The core sets `object.kind` and the backend everything else.
struct bk_device {
    Object object;
    const Backend *backend;
    char name[24]; // "cpu", "cuda:0"
};

extern const Backend reference_backend, cpu_backend;

// The CPU pool's size: BRIKI_NUM_THREADS, or the cores allowed.
int cpu_thread_count(void);
bk_error *cpu_check_thread_count(int64_t count);
bk_error *cpu_set_thread_count(int count);
void cpu_use_openmp(bk_parallel_region region, bk_thread_number thread_number);

// A plug-in exports one `const Backend` under this name.
#define BACKEND_PLUGIN_SYMBOL "bk_plugin_backend"
