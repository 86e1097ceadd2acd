// A chain runs a few jobs portion by portion, so that what passes between them stays in one core's cache. Each
// portion of a link is an ordinary job for one thread.
#pragma once

#include "backends/cpu/cpu.h"
#include "base/array.h"

enum { MAX_LINK_ARGS = JOB_MAX_VIEWS + MAP_MAX_OPERANDS };

typedef struct {
    int first_arg, arg_count;
    int output, epilogue_input, epilogue_output; // among its Args; the last is 0 without an epilogue
    bool constant_weights;
    // How far each Arg but the input and the weights moves for one row of the output, and for one channel.
    int64_t row_steps[MAX_LINK_ARGS], channel_steps[MAX_LINK_ARGS];
} Link;

typedef struct {
    Kernel *kernel;
    int link;
    int64_t channel;  // the first of those that pass between the links
    bool packs;       // or else it shares what an earlier portion has packed
    size_t packed_at; // in the chain's packed weights if they are constant, and otherwise in the workspace
} Portion;

// Starts the struct of each way of cutting.
typedef struct {
    Kernel base;
    Link links[MAX_CHAIN];
    int link_count, threads;
    ARRAY(Portion) portions;
    size_t portion_workspace_bytes, workers_at, worker_bytes;
} Chain;

// Where a portion reads and writes, and where its output starts in the link's.
typedef struct {
    void *input, *output; // a null output is the link's own
    int64_t row, channel;
} Place;

static inline const View *output_view(const Job *job) { return &job->views[job_input_count(job)]; }

static inline Scratch chain_borrow_scratch(const Chain *chain, const Launch *launch) {
    return scratch_borrow(chain->threads, chain->worker_bytes, (char *)launch->workspace + chain->workers_at);
}

int64_t chain_passed_bytes(const Job *jobs, int count);
void chain_start(Chain *chain, const Job *jobs, int count);
void chain_reserve_workers(Chain *chain, size_t bytes);
void chain_free_portions(Chain *chain);

// `job` is a link's with smaller views, and its whole epilogue. Leaves `*number` -1 if it is declined.
bk_error *chain_add_portion(Chain *chain, int link, int64_t channel, Job job, int *number);

// Packs the weights that are not constant.
bk_error *chain_begin(const Chain *chain, const Launch *launch);
void chain_run_portion(const Chain *chain, int number, const Launch *launch, const Place *place, void *workspace);

// Each leaves `*kernel` null where it would not pay.
bk_error *prepare_bands(const Job *jobs, int count, Kernel **kernel);
bk_error *prepare_slices(const Job *jobs, int count, Kernel **kernel);
