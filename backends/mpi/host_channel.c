// The host's channel. A thread of its own runs what has been started, since MPI moves nothing between calls.
#include <pthread.h>
#include <signal.h>

#include "backends/mpi/world.h"

enum { QUEUE_LENGTH = 64 };

typedef struct {
    Collective collective;
    void *data;
} Task;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Task tasks[QUEUE_LENGTH];
    uint64_t started, finished;
    bk_error *error; // the first since the last `finish`
    bool has_worker;
} queue = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void *work(void *unused) {
    pthread_mutex_lock(&queue.lock);
    for (;;) {
        while (queue.finished == queue.started)
            pthread_cond_wait(&queue.changed, &queue.lock);
        const Task task = queue.tasks[queue.finished % QUEUE_LENGTH];
        pthread_mutex_unlock(&queue.lock);
        bk_error *error = exchange(&task.collective, task.data, task.data);
        pthread_mutex_lock(&queue.lock);
        if (queue.error)
            release(error);
        else
            queue.error = error;
        queue.finished++;
        pthread_cond_broadcast(&queue.changed);
    }
    return unused;
}

// The worker takes no signals, which belong to the program's own threads.
static bool start_worker(void) {
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pthread_t worker;
    const bool running = pthread_create(&worker, NULL, work, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    if (running)
        pthread_detach(worker);
    return running;
}

static void lock_when_at_most(uint64_t pending) {
    pthread_mutex_lock(&queue.lock);
    while (queue.started - queue.finished > pending)
        pthread_cond_wait(&queue.changed, &queue.lock);
}

// After what has been started, so that all ranks keep one order.
static bk_error *run(const Collective *collective, const void *in, void *out, void *stream) {
    (void)stream;
    lock_when_at_most(0);
    bk_error *error = exchange(collective, in, out);
    pthread_mutex_unlock(&queue.lock);
    return error;
}

static bk_error *start(const Collective *collective, void *data, void *stream) {
    lock_when_at_most(QUEUE_LENGTH - 1);
    const bool queued = queue.has_worker = queue.has_worker || (world.threaded && start_worker());
    if (queued) {
        queue.tasks[queue.started++ % QUEUE_LENGTH] = (Task){*collective, data};
        pthread_cond_broadcast(&queue.changed);
    }
    pthread_mutex_unlock(&queue.lock);
    return queued ? NULL : run(collective, data, data, stream);
}

static bk_error *finish(void *stream) {
    (void)stream;
    lock_when_at_most(0);
    bk_error *error = queue.error;
    queue.error = NULL;
    pthread_mutex_unlock(&queue.lock);
    return error;
}

const Channel host_channel = {run, start, finish};
