#include "core/launch/kernel_cache.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/hash.h"

enum { SETS = 256, WAYS = 8, SMALL_KEY_BYTES = 4096 };

typedef struct {
    uint64_t hash, last_used;
    char *key; // null for an empty entry
    size_t key_bytes;
    Kernel *kernel;
    bool on_gpu;
} Entry;

static Entry entries[SETS][WAYS];
static uint64_t uses;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

// Freeing a GPU kernel calls the driver, which a child of fork cannot do. One more reference keeps each for good.
static void unlock_in_child(void) {
    for (int set = 0; set < SETS; set++)
        for (int way = 0; way < WAYS; way++)
            if (entries[set][way].on_gpu)
                retain(entries[set][way].kernel);
    unlock();
}

// A child of fork must not inherit a lock that another thread held.
__attribute__((constructor)) static void guard_fork(void) { pthread_atfork(lock, unlock, unlock_in_child); }

// With a null `key`, these only measure.
static size_t put(char *key, size_t at, const void *bytes, size_t count) {
    if (key)
        memcpy(key + at, bytes, count);
    return at + count;
}

static size_t put_map(char *key, size_t at, const Map *map) {
    if (!map)
        return put(key, at, &(int64_t){0}, sizeof(int64_t));
    const size_t axes = (size_t)map->rank * sizeof(int64_t);
    at = put(key, at, map, offsetof(Map, shape) + axes);
    for (int i = 0; i < map_operand_count(map); i++)
        at = put(key, at, &map->operands[i], offsetof(Operand, strides) + axes);
    return put(key, at, map->code, (size_t)map->length * sizeof(Instruction));
}

static size_t put_job(char *key, const Device *device, const Job *job) {
    size_t at = put(key, 0, &(uintptr_t){(uintptr_t)device}, sizeof(uintptr_t));
    at = put(key, at, job, job_key_bytes(job));
    for (int i = 0; i < job->map_count; i++)
        at = put_map(key, at, &job->maps[i]);
    return put_map(key, put_map(key, put_map(key, at, job->prologues[0]), job->prologues[1]), job->epilogue);
}

static bool look_up(const Entry *wanted, Kernel **kernel) {
    bool found = false;
    lock();
    for (Entry *entry = entries[wanted->hash % SETS], *end = entry + WAYS; entry < end && !found; entry++) {
        found = entry->key && entry->hash == wanted->hash && entry->key_bytes == wanted->key_bytes &&
                memcmp(entry->key, wanted->key, wanted->key_bytes) == 0;
        if (found) {
            entry->last_used = ++uses;
            *kernel = retain(entry->kernel);
        }
    }
    unlock();
    return found;
}

static void remember(Entry entry) {
    char *key = malloc(entry.key_bytes);
    if (!key)
        return; // the next call prepares again
    entry.key = memcpy(key, entry.key, entry.key_bytes);
    retain(entry.kernel);
    lock();
    Entry *set = entries[entry.hash % SETS], *oldest = set;
    for (int way = 1; way < WAYS; way++)
        oldest = set[way].last_used < oldest->last_used ? &set[way] : oldest;
    const Entry evicted = *oldest;
    entry.last_used = ++uses;
    *oldest = entry;
    unlock();
    free(evicted.key);
    release(evicted.kernel);
}

bk_error *kernel_for(Device *device, const Job *job, Kernel **kernel) {
    char small[SMALL_KEY_BYTES];
    Entry wanted = {.key_bytes = put_job(NULL, device, job), .on_gpu = device->backend->is_gpu};
    wanted.key = wanted.key_bytes <= sizeof small ? small : malloc(wanted.key_bytes);
    if (!wanted.key)
        return out_of_memory();
    put_job(wanted.key, device, job);
    wanted.hash = hash_bytes(wanted.key, wanted.key_bytes, 0);
    bk_error *error = NULL;
    if (!look_up(&wanted, kernel)) {
        error = device->backend->prepare(device, job, &wanted.kernel);
        if (!error && !wanted.kernel && !job_has_offer(job))
            error =
                fail(BK_ERROR_UNSUPPORTED, "%s has no %s kernel for this call", device->name, job_record(job)->name);
        if (!error) {
            remember(wanted);
            *kernel = wanted.kernel;
        }
    }
    if (wanted.key != small)
        free(wanted.key);
    return error;
}
