// A caller hires free workers into a team, so several callers can compute side by side. It deals the indices into one
// run for each member and offers each its run. Whoever finishes takes the far half of what another has left, so that
// runs stay long. The caller withdraws the offers that nobody has taken up, so that it never waits for a thread that is
// asleep or has no core.
#include "backends/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>

#include "backends/cpu/cpu.h"
#include "base/lock.h"
#include "base/platform.h"

#define SPIN_SECONDS 4e-4 // spans the gap between two eager calls; waking a thread takes a tenth of it
#define STAY_SECONDS 2e-3 // between two moves of a worker to another core

enum { IDLE, OFFERED, WORKING };
enum { SPINS_PER_LOOK = 128, SPINS_BEFORE_YIELDING = 32768, WORKER_STACK_BYTES = 2 << 20 };

typedef struct Worker {
    alignas(CACHE_LINE) atomic_int state;
    atomic_bool asleep;
    int place, team_size;
    struct Worker *const *team; // the caller has place 0
    Task task;
    void *context;
    _Atomic uint64_t run;          // the next index in the low half, and the end in the high half
    atomic_int callers_core, core; // where the two were when they last looked
    alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_cond_t wake;
    double last_move;
} Worker;

static Worker workers[MAX_THREADS];
static atomic_int chosen_count;

static struct {
    SpinLock lock; // guards all of this, except that a caller frees its workers without it
    int started, next_to_poach;
    atomic_bool is_hired[MAX_THREADS];
    pthread_t last_caller[MAX_THREADS];
} roster;

static struct {
    _Atomic bk_parallel_region region;
    atomic_bool is_busy; // the rest belongs to whoever has set this
    bk_thread_number thread_number;
    Worker members[MAX_THREADS];
} openmp;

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

static bool take_index(Worker *worker, int64_t *index) {
    int64_t end;
    if (take_from(worker, false, index, &end))
        return true;
    for (int turn = 1; turn < worker->team_size; turn++)
        if (take_from(worker->team[(worker->place + turn) % worker->team_size], true, index, &end)) {
            atomic_store_explicit(&worker->run, make_run(*index + 1, end), memory_order_relaxed);
            return true;
        }
    return false;
}

static void take_indices(Worker *worker) {
    const Task task = worker->task;
    void *context = worker->context;
    const int place = worker->place;
    for (int64_t index; take_index(worker, &index);)
        task(context, index, place);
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
            take_indices(worker);
            atomic_store_explicit(&worker->state, IDLE, memory_order_release);
        }
    }
    return NULL;
}

// A child of fork has none of the threads, and starts its own when it needs them.
static void forget_workers(void) {
    roster.started = 0;
    openmp.region = NULL; // GNU's hangs after a fork
    openmp.is_busy = false;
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

static void deal_indices(Worker *const *team, int size, int64_t count, Task task, void *context) {
    const int core = current_core();
    for (int i = 0; i < size; i++) {
        Worker *worker = team[i];
        worker->place = i;
        worker->team_size = size;
        worker->team = team;
        worker->task = task;
        worker->context = context;
        atomic_store_explicit(&worker->callers_core, core, memory_order_relaxed);
        atomic_store_explicit(&worker->run, make_run(part_start(count, size, i), part_start(count, size, i + 1)),
                              memory_order_relaxed);
    }
}

static bool is_free(int number) { return !atomic_load_explicit(&roster.is_hired[number], memory_order_acquire); }

static Worker *hire(int number, pthread_t caller) {
    atomic_store_explicit(&roster.is_hired[number], true, memory_order_relaxed);
    roster.last_caller[number] = caller;
    return &workers[number];
}

// Fills a team from place 1, and gives its size. A caller gets its last workers back if it can, since their caches hold
// its data. Other callers' workers are poached last, and in turn, so that teams which fit side by side soon settle.
static int hire_team(Worker **team, int wanted) {
    const pthread_t caller = pthread_self();
    const int pool_size = cpu_thread_count(), most = MAX(pool_size, wanted) - 1;
    int size = 1;
    spin_lock(&roster.lock);
    for (int i = 0; i < MIN(roster.started, most) && size < wanted; i++)
        if (pthread_equal(roster.last_caller[i], caller) && is_free(i))
            team[size++] = hire(i, caller);
    while (size < wanted && roster.started < most && start_worker(&workers[roster.started]))
        team[size++] = hire(roster.started++, caller);
    for (int turn = 0, usable = MIN(roster.started, most); turn < usable && size < wanted; turn++) {
        roster.next_to_poach = (roster.next_to_poach + 1) % usable;
        if (is_free(roster.next_to_poach))
            team[size++] = hire(roster.next_to_poach, caller);
    }
    spin_unlock(&roster.lock);
    return size;
}

// False if no worker is free.
static bool run_on_own_threads(int wanted, int64_t count, Task task, void *context) {
    Worker caller, *team[MAX_THREADS];
    team[0] = &caller;
    const int size = hire_team(team, wanted);
    if (size == 1)
        return false;
    deal_indices(team, size, count, task, context);
    // A worker that falls asleep just now may miss its offer. That costs only time: the others take its run.
    for (int i = 1; i < size; i++)
        atomic_store_explicit(&team[i]->state, OFFERED, memory_order_release);
    for (int i = 1; i < size; i++)
        if (atomic_load(&team[i]->asleep))
            wake(team[i]);

    take_indices(&caller);
    for (int i = 1; i < size; i++)
        withdraw_or_await(team[i]);
    for (int i = 1; i < size; i++) // only now, since each member looks at the others' runs until it is done
        atomic_store_explicit(&roster.is_hired[team[i] - workers], false, memory_order_release);
    return true;
}

static void serve_in_region(void *size) {
    const int place = openmp.thread_number();
    if (place < *(const int *)size)
        take_indices(&openmp.members[place]);
}

// False if another caller has the host's threads. A second region would double their number.
static bool run_on_openmp(int size, int64_t count, Task task, void *context) {
    if (atomic_exchange_explicit(&openmp.is_busy, true, memory_order_acquire))
        return false;
    const bk_parallel_region region = openmp.region;
    Worker *team[MAX_THREADS];
    for (int i = 0; i < size; i++)
        team[i] = &openmp.members[i];
    deal_indices(team, size, count, task, context);
    if (region) // always of one size, since GNU's ends the threads that a smaller one leaves out
        region(serve_in_region, &size, (unsigned)cpu_thread_count(), 0);
    atomic_store_explicit(&openmp.is_busy, false, memory_order_release);
    return region;
}

void parallel_for(int threads, int64_t count, Task task, void *context) {
    const int size = (int)MIN(MIN(threads, MAX_THREADS), count);
    if (size > 1 && count <= UINT32_MAX &&
        (openmp.region ? run_on_openmp : run_on_own_threads)(size, count, task, context))
        return;
    for (int64_t index = 0; index < count; index++)
        task(context, index, 0);
}

void cpu_use_openmp(bk_parallel_region region, bk_thread_number thread_number) {
    while (atomic_exchange_explicit(&openmp.is_busy, true, memory_order_acquire))
        sched_yield();
    openmp.region = region;
    openmp.thread_number = thread_number;
    atomic_store_explicit(&openmp.is_busy, false, memory_order_release);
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

bk_error *cpu_check_thread_count(int64_t count) {
    if (count >= 1 && count <= MAX_THREADS)
        return NULL;
    return fail(BK_ERROR_ARGUMENT, "the number of threads must be from 1 to %d, not %" PRId64, MAX_THREADS, count);
}

bk_error *cpu_set_thread_count(int count) {
    TRY(cpu_check_thread_count(count));
    atomic_store(&chosen_count, count);
    return NULL;
}
