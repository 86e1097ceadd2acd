#include "core/plan/replay/keys.h"

#include <string.h>

#include "base/object.h"

// The first few watches follow each other at once. After that the pause grows with the square of their number, until
// enough replays show that watching pays.
enum { FREE_WATCHES = 6, LONGEST_PAUSE = 1024, REPLAYS_THAT_REPAY = 32 };

int keys_find(const KeyList *keys, uint64_t key) {
    int position = keys->count - 1;
    while (position >= 0 && keys->items[position].key != key)
        position--;
    return position;
}

void keys_mark_used(KeyList *keys, uint64_t key) {
    const int position = keys_find(keys, key);
    if (position >= 0)
        keys->items[position].is_used = true;
}

void keys_remove(KeyList *keys, uint64_t key) {
    const int position = keys_find(keys, key);
    if (position >= 0)
        memmove(keys->items + position, keys->items + position + 1,
                (size_t)(--keys->count - position) * sizeof *keys->items);
}

uint64_t keys_issue(KeyList *keys, uint64_t *dropped) {
    memmove(keys->items + 1, keys->items, (size_t)keys->count++ * sizeof *keys->items);
    keys->items[0].key = ++keys->issued;
    keys->items[0].is_used = false;
    *dropped = keys->count > MOST_KEYS ? keys->items[MOST_KEYS].key : 0;
    for (int i = 0, unused = 0; i < keys->count; i++)
        if (!keys->items[i].is_used && ++unused > MOST_UNUSED_KEYS)
            *dropped = keys->items[i].key;
    keys_remove(keys, *dropped);
    return keys->issued;
}

bool pace_allows_watch(WatchPace *pace) {
    if (pace->replays >= REPLAYS_THAT_REPAY)
        *pace = (WatchPace){0};
    if (pace->pause == 0)
        return true;
    pace->pause--;
    return false;
}

void pace_count_watch(WatchPace *pace) {
    pace->watches = MIN(pace->watches + 1, LONGEST_PAUSE);
    pace->pause = pace->watches < FREE_WATCHES ? 0 : MIN(pace->watches * pace->watches / 4, LONGEST_PAUSE);
}
