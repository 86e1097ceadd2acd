// What the core asks of the plug-in that connects the processes of a job.
#pragma once

#include "backends/backend.h"

typedef enum { COLLECTIVE_ALL_REDUCE, COLLECTIVE_BROADCAST, COLLECTIVE_ALL_GATHER, COLLECTIVE_KINDS } CollectiveKind;

typedef enum { COMBINE_SUM, COMBINE_MEAN, COMBINE_MAX, COMBINE_MIN, COMBINE_PRODUCT } Combine;
#define COMBINE_NAMES "sum|mean|max|min|product"

// Every rank gives the same one. It has no padding, and is compared as bytes.
typedef struct {
    int32_t kind;
    DType dtype;     // never a 16-bit integer in an all-reduce, since NCCL has none
    int32_t combine; // of an all-reduce
    int32_t root;    // of a broadcast
    int64_t count;   // of the elements that each rank gives
} Collective;

// Moves one device's memory. `out` may be `in`, except in an all-gather. `stream` is null on the host.
typedef struct {
    bk_error *(*run)(const Collective *collective, const void *in, void *out, void *stream);
    // Runs in place beside later work, which must leave `data` alone until `finish`.
    bk_error *(*start)(const Collective *collective, void *data, void *stream);
    // Makes later work wait for all that has been started.
    bk_error *(*finish)(void *stream);
} Channel;

typedef struct {
    int rank, size, local_rank, local_size;
    int core_sharers; // the ranks that may run on this one's cores, itself among them
} Membership;

typedef struct {
    const char *version; // BK_VERSION
    // Called until it has succeeded once. The process leaves the job when it exits.
    bk_error *(*join)(Membership *membership);
    void (*set_timeout)(double seconds);
    // The first call for a GPU is itself a collective, so it cannot be part of a graph.
    bk_error *(*channel)(Device *device, const Channel **channel);
} Transport;

#define TRANSPORT_PLUGIN_SYMBOL "bk_plugin_transport"
