// The CPU's thread pool, its allocator and its measure of the machine.
#include <pthread.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "backends/cpu/cpu.h"
#include "tests/backend/harness/harness.h"

enum { MOST_TASKS = 300, THREADS = 5 };

typedef struct {
    int threads;
    int visits[MOST_TASKS];
    atomic_int inside[THREADS], faults;
    atomic_uint workers_seen;
    long nap_nanoseconds;
    bool nests;
} Round;

static bool round_is_right(int threads, int count, bool nests);

static void visit(void *context, int64_t index, int worker) {
    Round *round = context;
    if (worker >= round->threads) {
        round->faults++;
        return;
    }
    round->faults += round->inside[worker]++ != 0; // two threads would share scratch memory
    round->workers_seen |= 1U << worker;
    round->visits[index]++;
    if (round->nap_nanoseconds)
        nanosleep(&(struct timespec){0, round->nap_nanoseconds}, NULL);
    round->faults += round->nests && !round_is_right(2, 3, false);
    round->inside[worker]--;
}

static bool round_is_right(int threads, int count, bool nests) {
    Round round = {.threads = threads, .nests = nests};
    parallel_for(threads, count, visit, &round);
    for (int i = 0; i < MOST_TASKS; i++)
        round.faults += round.visits[i] != (i < count);
    return round.faults == 0;
}

static void *many_rounds(void *all_right) {
    for (int i = 0; i < 2000; i++)
        *(bool *)all_right &= round_is_right(1 + i % THREADS, i * 7 % MOST_TASKS, i % 100 == 0);
    return NULL;
}

static bool workers_take_part(void) {
    Round round = {.threads = 3, .nap_nanoseconds = 2000000};
    parallel_for(round.threads, 60, visit, &round);
    return round.faults == 0 && round.workers_seen > 1;
}

static void check_pool(void) {
    bool all_right[4] = {true, true, true, true};
    many_rounds(&all_right[0]);
    tap_ok(all_right[0], "each index runs once, also in a nested loop");

    pthread_t callers[3];
    for (int i = 0; i < COUNT_OF(callers); i++)
        if (pthread_create(&callers[i], NULL, many_rounds, &all_right[1 + i]))
            tap_abandon("cannot start a thread");
    for (int i = 0; i < COUNT_OF(callers); i++)
        pthread_join(callers[i], NULL);
    tap_ok(all_right[1] && all_right[2] && all_right[3], "several threads can call at once");

    nanosleep(&(struct timespec){0, 50000000}, NULL);
    const clock_t before = clock();
    nanosleep(&(struct timespec){0, 100000000}, NULL);
    tap_ok(clock() - before < CLOCKS_PER_SEC / 20, "idle workers sleep");
    tap_ok(workers_take_part(), "and wake again");

#if defined(__SANITIZE_THREAD__) || defined(__aarch64__)
    tap_skip("a child of fork starts its own workers", "ThreadSanitizer and qemu cannot start threads after a fork");
#else
    const pid_t child = fork();
    if (child == 0)
        _exit(workers_take_part() && round_is_right(THREADS, 100, false) ? 0 : 1);
    int status = 1;
    tap_ok(child > 0 && waitpid(child, &status, 0) == child && status == 0, "a child of fork starts its own workers");
#endif
}

static void check_allocator(Device *device) {
    const Backend *backend = device->backend;
    void *first = NULL, *second = NULL;
    must(backend->allocate(device, 1000000, &first));
    TAP_CHECK((uintptr_t)first % CACHE_LINE == 0 && backend->memory_use(device, true).in_use == 1000000);
    backend->deallocate(device, first, 1000000);
    must(backend->allocate(device, 999000, &second));
    tap_ok(second == first, "a freed block serves the next request of about its size");
    backend->deallocate(device, second, 999000);

    bool bounded = true;
    for (size_t bytes = 1; bytes < 64 << 20; bytes += bytes / 16 + 1) {
        must(backend->allocate(device, bytes, &first));
        ((char *)first)[bytes - 1] = 1;
        backend->deallocate(device, first, bytes);
        const MemoryUse use = backend->memory_use(device, false);
        bounded &= use.in_use == 0 && use.reserved <= 2 * use.peak + (32 << 20);
    }
    tap_ok(bounded, "requests of ever new sizes do not pile up");
    backend->trim(device);
    tap_ok(backend->memory_use(device, false).reserved == 0, "trimming gives everything back");

    bk_error *error = backend->allocate(device, SIZE_MAX, &first);
    tap_ok(error && error->code == BK_ERROR_MEMORY, "an impossible size is an error");
    release(error);
}

int main(void) {
    require_backend("cpu");
    check_pool();
    Device *device = test_device();
    check_allocator(device);

    Peaks single = {0};
    must(device->backend->measure_peaks(device, BK_F32, &(JobModes){.threads = 1}, &single));
    tap_ok(single.flops_per_second > 1e6 && single.flops_per_second < 1e12 && single.bytes_per_second > 1e6 &&
               single.bytes_per_second < 1e12,
           "one core's peaks are believable (%.3g flops and %.3g bytes a second)", single.flops_per_second,
           single.bytes_per_second);
    return tap_done();
}
