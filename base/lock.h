// Locks for objects too many to guard one by one at a fork. A child takes over one that another thread held then.
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

// For a few instructions. Zeroed, it is free.
typedef struct {
    atomic_uint holder; // the generation of the process that holds it
} SpinLock;

typedef struct {
    SpinLock gate; // guards `generation`
    unsigned generation;
    pthread_mutex_t mutex;
} Mutex;

// Grows in the child of each fork.
unsigned process_generation(void);

// Both give false if the lock was taken over, so that what it guards may be half changed.
bool spin_lock(SpinLock *lock);
bool mutex_lock(Mutex *mutex);

static inline void spin_unlock(SpinLock *lock) { atomic_store_explicit(&lock->holder, 0, memory_order_release); }
static inline void mutex_unlock(Mutex *mutex) { pthread_mutex_unlock(&mutex->mutex); }

void mutex_init(Mutex *mutex);
static inline void mutex_destroy(Mutex *mutex) { pthread_mutex_destroy(&mutex->mutex); }
