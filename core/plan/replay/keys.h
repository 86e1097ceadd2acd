// What each binding's `compile` needs, whatever its language: keys for its proofs, a bound on how many it keeps, and a
// pace for the slow watching that makes them. A plan calls these under its lock.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MOST_KEYS = 32, MOST_UNUSED_KEYS = 4 };

typedef struct {
    struct {
        uint64_t key;
        bool is_used;       // a call with this key was found fit to replay
    } items[MOST_KEYS + 1]; // the newest first, with room for one that is about to be dropped
    int count;
    uint64_t issued;
} KeyList;

// Gives a new key. If an old one must make room for it, that is put in `*dropped`, which is otherwise 0.
uint64_t keys_issue(KeyList *keys, uint64_t *dropped);
int keys_find(const KeyList *keys, uint64_t key); // -1 if it is not kept
void keys_mark_used(KeyList *keys, uint64_t key);
void keys_remove(KeyList *keys, uint64_t key);

typedef struct {
    int watches; // since replays last repaid them
    int pause;   // how many more calls pass before the next watch
    int64_t replays;
} WatchPace;

bool pace_allows_watch(WatchPace *pace); // counts one call
void pace_count_watch(WatchPace *pace);
