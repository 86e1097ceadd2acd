// Devices and the thread pool.
#include "capi/check.h"

bk_error *bk_device_open(const char *name, bk_device **device) {
    EXPECT_POINTER(name);
    EXPECT_POINTER(device);
    return device_open(name, device);
}

const char *bk_device_name(const bk_device *device) { return object_is(device, &device_kind) ? device->name : ""; }

bk_error *bk_devices_describe(bk_text **json) {
    EXPECT_POINTER(json);
    Text text = {0};
    devices_describe(&text);
    return hand_over_text(&text, json);
}

bk_error *bk_device_synchronize(bk_device *device) {
    EXPECT(device, device_kind);
    return device->backend->synchronize ? device->backend->synchronize(device) : NULL;
}

bk_error *bk_device_poll(bk_device *device) {
    EXPECT(device, device_kind);
    const Backend *backend = device->backend;
    return backend->is_gpu && backend->has_fault(device) ? backend->synchronize(device) : NULL;
}

bk_error *bk_device_stream(bk_device *device, void **stream) {
    EXPECT(device, device_kind);
    EXPECT_POINTER(stream);
    if (device->backend->is_gpu)
        return device->backend->stream(device, stream);
    *stream = NULL;
    return NULL;
}

bk_error *bk_device_signal_stream(bk_device *device, void *stream) {
    EXPECT(device, device_kind);
    return device_order(device, stream, QUEUE_FIRST);
}

bk_error *bk_device_await_stream(bk_device *device, void *stream) {
    EXPECT(device, device_kind);
    return device_order(device, stream, STREAM_FIRST);
}

static MemoryUse memory_use(Device *device, bool reset_peak) {
    return device->backend->memory_use ? device->backend->memory_use(device, reset_peak) : (MemoryUse){0};
}

bk_error *bk_device_memory(bk_device *device, int64_t *in_use, int64_t *peak, int64_t *reserved) {
    EXPECT(device, device_kind);
    const MemoryUse use = memory_use(device, false);
    if (in_use)
        *in_use = use.in_use;
    if (peak)
        *peak = use.peak;
    if (reserved)
        *reserved = use.reserved;
    return NULL;
}

bk_error *bk_device_reset_peak(bk_device *device) {
    EXPECT(device, device_kind);
    memory_use(device, true);
    return NULL;
}

bk_error *bk_device_trim(bk_device *device) {
    EXPECT(device, device_kind);
    if (device->backend->trim)
        device->backend->trim(device);
    return NULL;
}

bk_error *bk_threads_set(int32_t count) { return cpu_set_thread_count(count); }
int32_t bk_threads_get(void) { return cpu_thread_count(); }

bk_error *bk_threads_use_openmp(bk_parallel_region region, bk_thread_number thread_number) {
    if (!region != !thread_number)
        return fail(BK_ERROR_ARGUMENT, "%s: give both functions, or neither", __func__);
    cpu_use_openmp(region, thread_number);
    return NULL;
}
