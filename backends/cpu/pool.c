// One caller at a time owns the pool. It deals the indices into one run for each worker and offers each its run.
// Whoever finishes takes the far half of what another has left, so that runs stay long. The caller withdraws the
// offers that nobody has taken up, so that it never waits for a thread that is asleep or has no core.
#include "backends/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>

#include "backends/cpu/cpu.h"
#include "base/platform.h"

#define SPIN_SECONDS 4e-4 // spans the gap between two eager calls; waking a thread takes a tenth of it
#define STAY_SECONDS 2e-3 // between two moves of a worker to another core

enum { IDLE, OFFERED, WORKING };
enum { SPINS_PER_LOOK = 128, SPINS_BEFORE_YIELDING = 32768, WORKER_STACK_BYTES = 2 << 20 };

typedef struct {
    alignas(CACHE_LINE) atomic_int state;
    atomic_bool asleep;
    int team; // how many runs the indices were dealt into
    Task task;
    void *context;
    _Atomic uint64_t run;          // the next index in the low half, and the end in the high half
    atomic_int callers_core, core; // where the two were when they last looked
    alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_cond_t wake;
    double last_move;
} Worker;

static Worker workers[MAX_THREADS]; // number 0 is the caller
static atomic_bool pool_is_busy;
static int started = 1; // belongs to the pool's owner
static atomic_int chosen_count;
static struct {
    bk_parallel_region region;
    bk_thread_number thread_number;
} openmp; // belongs to the pool's owner

static inline void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static uint64_t make_run(int64_t next, int64_t end) { return (uint64_t)next | (uint64_t)end << 32; }

// Takes the first index of a run, or the far half of it. False if it is empty.
static bool take_from(Worker *owner, bool far_half, int64_t *first, int64_t *end) {
    uint64_t run = atomic_load_explicit(&owner->run, memory_order_relaxed), rest;
    do {
        const int64_t next = (uint32_t)run, last = (int64_t)(run >> 32);
        if (next >= last)
            return false;
        *first = far_half ? (next + last) / 2 : next;
        *end = far_half ? last : next + 1;
        rest = far_half ? make_run(next, *first) : make_run(*end, last);
    } while (!atomic_compare_exchange_weak(&owner->run, &run, rest));
    return true;
}

static bool take_index(int self, int64_t *index) {
    Worker *worker = &workers[self];
    int64_t end;
    if (take_from(worker, false, index, &end))
        return true;
    for (int turn = 1; turn < worker->team; turn++)
        if (take_from(&workers[(self + turn) % worker->team], true, index, &end)) {
            atomic_store_explicit(&worker->run, make_run(*index + 1, end), memory_order_relaxed);
            return true;
        }
    return false;
}

static void take_indices(int self) {
    const Task task = workers[self].task;
    void *context = workers[self].context;
    for (int64_t index; take_index(self, &index);)
        task(context, index, self);
}

// Where no core is idle, the system wakes a thread on its waker's core, and may leave the two there for a long time.
static void avoid_caller(Worker *worker) {
    const int core = atomic_load_explicit(&worker->callers_core, memory_order_relaxed);
    if (core < 0 || core != current_core() || seconds_now() - worker->last_move < STAY_SECONDS)
        return;
    leave_core(core);
    worker->last_move = seconds_now();
}

static bool spin_for_offer(Worker *worker) {
    double deadline = 0;
    for (;;) {
        avoid_caller(worker);
        for (int spin = 0; spin < SPINS_PER_LOOK; spin++, pause_briefly())
            if (atomic_load_explicit(&worker->state, memory_order_relaxed) == OFFERED)
                return true;
        const double now = seconds_now();
        if (deadline == 0)
            deadline = now + SPIN_SECONDS;
        else if (now > deadline)
            return false;
    }
}

static void sleep_until_woken(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    atomic_store(&worker->asleep, true);
    while (atomic_load(&worker->asleep) && atomic_load(&worker->state) != OFFERED)
        pthread_cond_wait(&worker->wake, &worker->lock);
    atomic_store(&worker->asleep, false);
    pthread_mutex_unlock(&worker->lock);
}

static void wake(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    atomic_store(&worker->asleep, false);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->wake);
}

static void *serve(void *argument) {
    Worker *worker = argument;
    for (;;) {
        int expected = OFFERED;
        if (!spin_for_offer(worker)) {
            sleep_until_woken(worker);
        } else if (atomic_compare_exchange_strong(&worker->state, &expected, WORKING)) {
            atomic_store_explicit(&worker->core, current_core(), memory_order_relaxed);
            take_indices((int)(worker - workers));
            atomic_store_explicit(&worker->state, IDLE, memory_order_release);
        }
    }
    return NULL;
}

// A child of fork has none of the threads, and starts its own when it needs them.
static void forget_workers(void) {
    started = 1;
    openmp.region = NULL; // GNU's hangs after a fork
    atomic_store(&pool_is_busy, false);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

static bool start_worker(Worker *worker) {
    atomic_store(&worker->state, IDLE);
    atomic_store(&worker->asleep, false);
    atomic_store(&worker->callers_core, current_core());
    pthread_attr_t attributes;
    if (pthread_mutex_init(&worker->lock, NULL) || pthread_cond_init(&worker->wake, NULL) ||
        pthread_attr_init(&attributes))
        return false;
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);

    // The host's signal handlers expect the host's own threads.
    sigset_t every, before;
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before);
    pthread_t thread;
    const bool running = pthread_create(&thread, &attributes, serve, worker) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return running;
}

static void withdraw_or_await(Worker *worker) {
    int state = atomic_load_explicit(&worker->state, memory_order_acquire);
    if (state == OFFERED && atomic_compare_exchange_strong(&worker->state, &state, IDLE))
        return;
    for (int64_t spin = 0; atomic_load_explicit(&worker->state, memory_order_acquire) != IDLE; spin++) {
        // Yielding can give a whole time slice to another process, but the worker may be waiting for this very core.
        const bool shares_core = atomic_load_explicit(&worker->core, memory_order_relaxed) == current_core();
        if (spin < (shares_core ? SPINS_PER_LOOK : SPINS_BEFORE_YIELDING))
            pause_briefly();
        else
            sched_yield();
    }
}

static void deal_indices(int team, int64_t count, Task task, void *context) {
    const int core = current_core();
    for (int i = 0; i < team; i++) {
        Worker *worker = &workers[i];
        worker->team = team;
        worker->task = task;
        worker->context = context;
        atomic_store_explicit(&worker->callers_core, core, memory_order_relaxed);
        atomic_store_explicit(&worker->run, make_run(part_start(count, team, i), part_start(count, team, i + 1)),
                              memory_order_relaxed);
    }
}

static void run_on_own_threads(int team) {
    // A worker that falls asleep just now may miss its offer. That costs only time: the others take its run.
    for (int i = 1; i < team; i++)
        atomic_store_explicit(&workers[i].state, OFFERED, memory_order_release);
    for (int i = 1; i < team; i++)
        if (atomic_load(&workers[i].asleep))
            wake(&workers[i]);

    take_indices(0);
    for (int i = 1; i < team; i++)
        withdraw_or_await(&workers[i]);
}

static void serve_in_region(void *team) {
    const int self = openmp.thread_number();
    if (self < *(const int *)team)
        take_indices(self);
}

void parallel_for(int threads, int64_t count, Task task, void *context) {
    int team = (int)MIN(MIN(threads, MAX_THREADS), count);
    if (team <= 1 || count > UINT32_MAX || atomic_exchange_explicit(&pool_is_busy, true, memory_order_acquire)) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    while (!openmp.region && started < team && start_worker(&workers[started]))
        started++;
    team = openmp.region ? team : MIN(team, started);
    deal_indices(team, count, task, context);
    if (openmp.region) // always of one size, since GNU's ends the threads that a smaller one leaves out
        openmp.region(serve_in_region, &team, (unsigned)cpu_thread_count(), 0);
    else
        run_on_own_threads(team);
    atomic_store_explicit(&pool_is_busy, false, memory_order_release);
}

void cpu_use_openmp(bk_parallel_region region, bk_thread_number thread_number) {
    while (atomic_exchange_explicit(&pool_is_busy, true, memory_order_acquire))
        sched_yield();
    openmp.region = region;
    openmp.thread_number = thread_number;
    atomic_store_explicit(&pool_is_busy, false, memory_order_release);
}

// 0 if the variable is not set, and -1 if it is not a thread count.
static int count_from_environment(void) {
    const char *text = getenv("BRIKI_NUM_THREADS");
    if (!text || !*text)
        return 0;
    char *end;
    const long count = strtol(text, &end, 10);
    return *end || count < 1 || count > MAX_THREADS ? -1 : (int)count;
}

bk_error *pool_check_environment(void) {
    if (count_from_environment() >= 0)
        return NULL;
    return fail(BK_ERROR_ARGUMENT, "BRIKI_NUM_THREADS is \"%s\", but must be a whole number from 1 to %d",
                getenv("BRIKI_NUM_THREADS"), MAX_THREADS);
}

int cpu_thread_count(void) {
    int count = atomic_load_explicit(&chosen_count, memory_order_relaxed);
    if (count)
        return count;
    const int asked = count_from_environment(), cores = allowed_cores();
    atomic_compare_exchange_strong(&chosen_count, &count, asked > 0 ? asked : MIN(cores, MAX_THREADS));
    return atomic_load(&chosen_count);
}

bk_error *cpu_set_thread_count(int count) {
    if (count < 1 || count > MAX_THREADS)
        return fail(BK_ERROR_ARGUMENT, "the number of threads must be from 1 to %d, not %d", MAX_THREADS, count);
    atomic_store(&chosen_count, count);
    return NULL;
}
