// Finding devices by name.
#pragma once

#include "backends/backend.h"

extern const ObjectKind device_kind;

// Its tensors have no memory and no kernel runs on it, so a call there is a shape query.
extern Device meta_device;

bk_error *device_open(const char *name, Device **device);
// Likewise, but a GPU without an index is the one whose turn it is, counting round those that can be used.
bk_error *device_open_in_turn(const char *name, int turn, Device **device);
void devices_describe(Text *json);

static inline bk_error *device_run(Device *device, const Kernel *kernel, const Launch *launch, int arg_count) {
    return device->backend->run ? device->backend->run(device, kernel, launch, arg_count) : kernel->run(kernel, launch);
}

static inline bk_error *device_share_memory(Device *device) {
    return device->backend->run ? device->backend->share_memory(device) : NULL;
}

static inline bk_error *device_order(Device *device, void *stream, Precedence precedence) {
    return device->backend->is_gpu ? device->backend->order(device, stream, precedence) : NULL;
}
