#include "base/lock.h"

#include <sched.h>

static unsigned generation = 1; // changes only while the process has one thread

static void note_fork(void) { generation++; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

unsigned process_generation(void) { return generation; }

bool spin_lock(SpinLock *lock) {
    unsigned holder;
    while ((holder = atomic_exchange_explicit(&lock->holder, generation, memory_order_acquire)) == generation)
        sched_yield();
    return !holder;
}

void mutex_init(Mutex *mutex) {
    mutex->generation = generation;
    pthread_mutex_init(&mutex->mutex, NULL);
}

bool mutex_lock(Mutex *mutex) {
    spin_lock(&mutex->gate);
    const bool is_first = mutex->generation != generation;
    const bool was_held = is_first && pthread_mutex_trylock(&mutex->mutex) != 0;
    if (was_held) {
        mutex_init(mutex);
        pthread_mutex_lock(&mutex->mutex);
    }
    mutex->generation = generation;
    spin_unlock(&mutex->gate);
    if (!is_first)
        pthread_mutex_lock(&mutex->mutex);
    return !was_held;
}
