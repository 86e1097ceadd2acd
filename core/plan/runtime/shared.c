// Folded and packed weights are known by a key of their contents, so that all plans and threads hold one copy.
#include "core/plan/runtime/runner.h"

enum { BUCKETS = 1024 };

struct SharedValue {
    uint64_t key;
    Buffer *buffer;
    int holders;
    SharedValue *next;
};

static SharedValue *buckets[BUCKETS];
static SpinLock table_lock;

static void lock(void) {
    if (!spin_lock(&table_lock)) // at a fork, another thread was changing the table
        memset(buckets, 0, sizeof buckets);
}

static SharedValue *find_locked(uint64_t key) {
    SharedValue *value = buckets[key % BUCKETS];
    while (value && value->key != key)
        value = value->next;
    if (value)
        value->holders++;
    return value;
}

SharedValue *shared_find(uint64_t key) {
    lock();
    SharedValue *value = find_locked(key);
    spin_unlock(&table_lock);
    return value;
}

SharedValue *shared_publish(uint64_t key, Buffer *buffer) {
    SharedValue *value = malloc(sizeof *value);
    if (!value) {
        release(buffer);
        return NULL;
    }
    lock();
    SharedValue *earlier = find_locked(key);
    *value = (SharedValue){key, buffer, 1, buckets[key % BUCKETS]};
    if (!earlier)
        buckets[key % BUCKETS] = value;
    spin_unlock(&table_lock);
    if (!earlier)
        return value;
    release(buffer);
    free(value);
    return earlier;
}

Buffer *shared_buffer(const SharedValue *value) { return value->buffer; }

void shared_release(SharedValue *value) {
    if (!value)
        return;
    lock();
    const bool is_last = --value->holders == 0;
    SharedValue **link = &buckets[value->key % BUCKETS];
    while (is_last && *link && *link != value)
        link = &(*link)->next;
    if (is_last && *link)
        *link = value->next;
    spin_unlock(&table_lock);
    if (is_last) {
        release(value->buffer);
        free(value);
    }
}
