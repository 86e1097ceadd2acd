// The CPU's thread pool.
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "backends/cpu/cpu.h"
#include "base/platform.h"
#include "tests/backend/harness/harness.h"

enum { MOST_TASKS = 300, THREADS = 5, CALLERS = 8 };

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
    for (int i = 0; i < 800; i++)
        *(bool *)all_right &= round_is_right(1 + i % THREADS, i * 7 % MOST_TASKS, i % 100 == 0);
    return NULL;
}

static bool workers_take_part(void) {
    Round round = {.threads = 3, .nap_nanoseconds = 2000000};
    parallel_for(round.threads, 60, visit, &round);
    return round.faults == 0 && round.workers_seen > 1;
}

static void check_callers(void) {
    bool all_right[CALLERS];
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        all_right[i] = true;
        if (pthread_create(&callers[i], NULL, many_rounds, &all_right[i]))
            tap_abandon("cannot start a thread");
    }
    int right = 0;
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(callers[i], NULL);
        right += all_right[i];
    }
    tap_ok(right == CALLERS, "eight threads can call at once");
}

typedef struct {
    atomic_int *inside;
    int expected;
    atomic_int met;
} Meeting;

// Waits until `expected` tasks are running at once, which needs as many threads.
static void meet(void *context, int64_t index, int worker) {
    (void)index, (void)worker;
    Meeting *meeting = context;
    ++*meeting->inside;
    for (const double end = seconds_now() + 10; *meeting->inside < meeting->expected && seconds_now() < end;)
        nanosleep(&(struct timespec){0, 100000}, NULL);
    meeting->met += *meeting->inside >= meeting->expected;
}

static void *meet_in_threes(void *meeting) {
    parallel_for(3, 3, meet, meeting);
    return NULL;
}

static void call_while_inside(void *seen, int64_t index, int worker) {
    (void)worker;
    Round round = {.threads = 3, .nap_nanoseconds = 1000000};
    if (index == 0) {
        parallel_for(round.threads, 20, visit, &round);
        *(unsigned *)seen = round.workers_seen;
    }
}

static void check_teams(void) {
    const int before = cpu_thread_count();
    atomic_int inside = 0;
    Meeting meeting = {&inside, 6};
    pthread_t other;
    if (cpu_set_thread_count(6) || pthread_create(&other, NULL, meet_in_threes, &meeting))
        tap_abandon("cannot start a thread");
    meet_in_threes(&meeting);
    pthread_join(other, NULL);
    tap_ok(meeting.met == 6, "two teams of three run side by side in a pool of six");

    unsigned seen = 0;
    if (cpu_set_thread_count(3))
        tap_abandon("cannot shrink the pool");
    parallel_for(3, 3, call_while_inside, &seen);
    tap_ok(seen == 1, "a second caller gets no worker beyond the pool's size");
    release(cpu_set_thread_count(before));
}

static void check_sleep(void) {
    nanosleep(&(struct timespec){0, 50000000}, NULL);
    const clock_t before = clock();
    nanosleep(&(struct timespec){0, 100000000}, NULL);
    tap_ok(clock() - before < CLOCKS_PER_SEC / 20, "idle workers sleep");
    tap_ok(workers_take_part(), "and wake again");
}

static void check_moving(void) {
    cpu_set_t before, after;
    if (allowed_cores() < 2 || sched_getaffinity(0, sizeof before, &before) != 0) {
        tap_skip("a thread can leave its core", "there is one core");
        return;
    }
    int moves = 0;
    for (int i = 0; i < 20; i++) {
        const int core = current_core();
        leave_core(core);
        moves += current_core() != core;
    }
    tap_ok(moves > 10 && sched_getaffinity(0, sizeof after, &after) == 0 && CPU_EQUAL(&before, &after),
           "a thread can leave its core, and keeps its affinity");
}

#if defined(__SANITIZE_THREAD__) || defined(__aarch64__)
static void check_fork(void) {
    tap_skip("a child of fork starts its own workers", "ThreadSanitizer and qemu cannot start threads after a fork");
}
#else
static void *keep_pool_busy(void *stop) {
    while (!*(atomic_bool *)stop)
        round_is_right(THREADS, MOST_TASKS, false);
    return NULL;
}

static bool child_works(void) {
    const pid_t child = fork();
    if (child == 0)
        _exit(workers_take_part() && round_is_right(THREADS, 100, false) ? 0 : 1);
    int status = 1;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static void check_fork(void) {
    tap_ok(child_works(), "a child of fork starts its own workers");
    atomic_bool stop = false;
    pthread_t caller;
    if (pthread_create(&caller, NULL, keep_pool_busy, &stop))
        tap_abandon("cannot start a thread");
    bool all_work = true;
    for (int i = 0; i < 8; i++)
        all_work &= child_works();
    stop = true;
    pthread_join(caller, NULL);
    tap_ok(all_work, "also if another thread was using the pool");
}
#endif

int main(void) {
    require_backend("cpu");
    bool all_right = true;
    many_rounds(&all_right);
    tap_ok(all_right, "each index runs once, also in a nested loop");
    check_callers();
    check_teams();
    check_sleep();
    check_moving();
    check_fork();
    return tap_done();
}
