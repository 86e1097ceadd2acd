// Finding devices by name.
#pragma once

#include "backends/backend.h"

extern const ObjectKind device_kind;

// Its tensors have no memory and no kernel runs on it, so a call there is a shape query.
extern Device meta_device;

bk_error *device_open(const char *name, Device **device);
void devices_describe(Text *json);

static inline bk_error *device_order(Device *device, void *stream, Precedence precedence) {
    return device->backend->is_gpu ? device->backend->order(device, stream, precedence) : NULL;
}
