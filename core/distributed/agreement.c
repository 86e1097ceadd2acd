// Comparing what the ranks have, so that a difference is an error and not a hang.
#include "core/distributed/replica.h"

// Null once the scope has failed.
static void *gather_bytes(Scope *scope, const Communicator *communicator, const void *own, int64_t bytes) {
    void *all = scope_allocate(scope, (size_t)communicator->member.size, (size_t)bytes);
    Device *host;
    const Channel *channel;
    if (scope->error || !scope_check(scope, device_open("cpu", &host)) ||
        !scope_check(scope, communicator->transport->channel(host, &channel)) ||
        !scope_check(scope, channel->run(&(Collective){COLLECTIVE_ALL_GATHER, BK_U8, .count = bytes}, own, all, NULL)))
        return NULL;
    return all;
}

static void refuse_difference(Scope *scope, const char *first, const char *other, int rank) {
    size_t line = 0;
    for (size_t i = 0; first[i] == other[i]; i++)
        line = first[i] == '\n' ? i + 1 : line;
    first = first[line] ? first + line : "nothing more";
    other = other[line] ? other + line : "nothing more";
    refuse(scope, BK_ERROR_SHAPE, "the ranks' models differ: rank 0 has %.*s where rank %d has %.*s",
           (int)strcspn(first, "\n"), first, rank, (int)strcspn(other, "\n"), other);
}

void require_same_lines(Scope *scope, const Communicator *communicator, const Text *lines) {
    scope_check_memory(scope, !lines->failed);
    const int size = communicator->member.size;
    int64_t room = (int64_t)lines->length + 1;
    const int64_t *rooms = gather_bytes(scope, communicator, &room, sizeof room);
    for (int rank = 0; rooms && rank < size; rank++)
        room = MAX(room, rooms[rank]);
    char *padded = scope_allocate(scope, (size_t)room, 1);
    if (!padded)
        return;
    memcpy(padded, text_chars(lines), lines->length);
    const char *all = gather_bytes(scope, communicator, padded, room);
    for (int rank = 1; all && rank < size && !scope->error; rank++)
        if (strcmp(all, all + rank * room) != 0)
            refuse_difference(scope, all, all + rank * room, rank);
}
