// The entries of a Backend that are the same wherever the memory is the host's.
#pragma once

#include <string.h>

#include "backends/backend.h"

static inline int host_device_count(void) { return 1; }

static inline bk_error *host_copy(Device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    if (bytes)
        memcpy(to, from, bytes);
    return NULL;
}

static inline bk_error *host_synchronize(Device *device) {
    (void)device;
    return NULL;
}
