// Collectives on host memory. They use only MPI's non-blocking calls, so that waiting can time out and can leave the
// core to other work.
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "backends/mpi/world.h"
#include "base/platform.h"

enum { LEAVING = COLLECTIVE_KINDS };
enum { ROUND_BYTES = 8 << 20, SMALL_BYTES = 128 << 10 };

static struct {
    pid_t process;
    Collective intent, *intents; // this rank's and everyone's, which must outlive a request that timed out
    char *parts, *combined;
    int *counts, *offsets, *own_counts, *part_offsets, *zeros; // bytes, for each rank
    bk_error *broken;                                          // why no further collective can succeed
    bool stuck;
} state;

bk_error *exchange_open(void) {
    const size_t size = (size_t)world.member.size, slack = size * sizeof(double);
    state.intents = calloc(size, sizeof *state.intents);
    state.parts = malloc(ROUND_BYTES + slack);
    state.combined = malloc(ROUND_BYTES / size + slack);
    state.counts = calloc(5 * size, sizeof *state.counts);
    if (!state.intents || !state.parts || !state.combined || !state.counts) {
        free(state.intents), free(state.parts), free(state.combined), free(state.counts);
        return out_of_memory();
    }
    state.offsets = state.counts + size;
    state.own_counts = state.offsets + size;
    state.part_offsets = state.own_counts + size;
    state.zeros = state.part_offsets + size;
    state.process = getpid();
    return NULL;
}

static bk_error *break_off(bk_error *error) {
    if (!state.broken)
        state.broken = retain(error);
    return error;
}

// Polls quickly while messages move or have just been sent, and ever more slowly after.
static bk_error *await(bk_error *posting_error, MPI_Request *request, double timeout) {
    const double busy_poll = 5e-6, patience = 2e-4, longest_nap = 5e-4, start = seconds_now();
    double last_work = start;
    bk_error *error = posting_error;
    for (int done = 0; !error;) {
        const double before = seconds_now();
        error = CALL_MPI(MPI_Test, request, &done, MPI_STATUS_IGNORE);
        if (done && !error)
            return NULL;
        const double now = seconds_now();
        last_work = now - before > busy_poll && before - last_work < patience ? now : last_work;
        if (!error && now - start > timeout)
            error = fail(BK_ERROR_IO,
                         "rank %d has waited %g seconds for the others. One of them is stuck, or skipped this call. If "
                         "it is only slow, raise the timeout",
                         world.member.rank, timeout);
        if (now - last_work < patience) {
            sched_yield();
        } else {
            nanosleep(&(struct timespec){0, (long)(1e9 * MIN((now - last_work) / 8, longest_nap))}, NULL);
            last_work = now - before > 10 * busy_poll ? seconds_now() : last_work;
        }
    }
    state.stuck = true;
    return break_off(error);
}

#define AWAIT(timeout, function, ...)                                                                                  \
    do {                                                                                                               \
        MPI_Request request;                                                                                           \
        TRY(await(CALL_MPI(function, __VA_ARGS__, world.peers, &request), &request, timeout));                         \
    } while (0)

static bk_error *gather_bytes(const void *in, size_t bytes, void *out, double timeout) {
    if (bytes > INT_MAX)
        return fail(BK_ERROR_UNSUPPORTED, "each rank can give at most 2 GiB, not %zu bytes", bytes);
    AWAIT(timeout, MPI_Iallgather, in, (int)bytes, MPI_BYTE, out, (int)bytes, MPI_BYTE);
    return NULL;
}

static void describe(const Collective *collective, char text[96]) {
    static const char *const combines[] = {"sum", "mean", "max", "min", "product"};
    int length = 0;
    if (collective->kind == COLLECTIVE_ALL_REDUCE)
        length = snprintf(text, 40, "all_reduce (%s)", combines[collective->combine]);
    else if (collective->kind == COLLECTIVE_BROADCAST)
        length = snprintf(text, 40, "broadcast from rank %d", collective->root);
    else
        length = snprintf(text, 40, "all_gather");
    snprintf(text + length, 56, " of %" PRId64 " %s values", collective->count, dtype_name(collective->dtype));
}

// Every rank sees every intent, so all come to the same verdict.
static bk_error *agree(const Collective *collective, double timeout) {
    state.intent = *collective;
    TRY(gather_bytes(&state.intent, sizeof state.intent, state.intents, timeout));
    for (int rank = 0; rank < world.member.size; rank++)
        if (state.intents[rank].kind == LEAVING)
            return break_off(
                fail(BK_ERROR_IO, "rank %d has left the job. Every rank must take the same number of steps", rank));
    for (int rank = 1; rank < world.member.size; rank++) {
        if (memcmp(&state.intents[0], &state.intents[rank], sizeof *collective) != 0) {
            char first[96], other[96];
            describe(&state.intents[0], first);
            describe(&state.intents[rank], other);
            return fail(BK_ERROR_SHAPE, "the ranks disagree: rank 0 is in %s, but rank %d is in %s", first, rank,
                        other);
        }
    }
    return NULL;
}

// Each rank combines one slice of everyone's data and hands it back to all, so it sends under twice its own bytes.
static bk_error *reduce_round(const Collective *collective, const char *in, char *out, int count) {
    const int size = world.member.size, width = dtype_size(collective->dtype), slice = (int)divide_up(count, size);
    for (int rank = 0; rank < size; rank++) {
        state.offsets[rank] = MIN(rank * slice, count) * width;
        state.counts[rank] = MIN((rank + 1) * slice, count) * width - state.offsets[rank];
    }
    const int own_bytes = state.counts[world.member.rank];
    for (int rank = 0; rank < size; rank++) {
        state.own_counts[rank] = own_bytes;
        state.part_offsets[rank] = rank * own_bytes;
    }
    AWAIT(world.timeout, MPI_Ialltoallv, in, state.counts, state.offsets, MPI_BYTE, state.parts, state.own_counts,
          state.part_offsets, MPI_BYTE);
    combine_parts(collective, state.parts, size, own_bytes / width, state.combined);
    AWAIT(world.timeout, MPI_Ialltoallv, state.combined, state.own_counts, state.zeros, MPI_BYTE, out, state.counts,
          state.offsets, MPI_BYTE);
    return NULL;
}

static bk_error *all_reduce(const Collective *collective, const char *in, char *out, size_t bytes) {
    if (bytes * (size_t)world.member.size <= SMALL_BYTES) { // one trip instead of two
        TRY(gather_bytes(in, bytes, state.parts, world.timeout));
        combine_parts(collective, state.parts, world.member.size, collective->count, out);
        return NULL;
    }
    for (size_t at = 0; at < bytes; at += ROUND_BYTES)
        TRY(reduce_round(collective, in + at, out + at,
                         (int)MIN(bytes - at, ROUND_BYTES) / dtype_size(collective->dtype)));
    return NULL;
}

static bk_error *broadcast(int root, const char *in, char *out, size_t bytes) {
    if (world.member.rank == root && in != out && bytes)
        memcpy(out, in, bytes);
    for (size_t at = 0; at < bytes; at += ROUND_BYTES)
        AWAIT(world.timeout, MPI_Ibcast, out + at, (int)MIN(bytes - at, ROUND_BYTES), MPI_BYTE, root);
    return NULL;
}

bk_error *exchange(const Collective *collective, const void *in, void *out) {
    if (getpid() != state.process)
        return fail(BK_ERROR_IO, "a forked child is not a member of the job");
    if (state.broken)
        return retain(state.broken);
    TRY(agree(collective, world.timeout));
    const size_t bytes = (size_t)collective->count * (size_t)dtype_size(collective->dtype);
    if (!bytes)
        return NULL;
    if (collective->kind == COLLECTIVE_ALL_REDUCE)
        return all_reduce(collective, in, out, bytes);
    if (collective->kind == COLLECTIVE_BROADCAST)
        return broadcast(collective->root, in, out, bytes);
    return gather_bytes(in, bytes, out, world.timeout);
}

void exchange_leave(void) {
    if (!state.broken && getpid() == state.process)
        release(agree(&(Collective){LEAVING}, INFINITY));
}

bool exchange_is_stuck(void) { return state.stuck; }
