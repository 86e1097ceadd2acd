// The CPU's allocator and its measure of the machine.
#include "backends/cpu/cpu.h"
#include "base/platform.h"
#include "tests/backend/harness/harness.h"

static void check_allocator(Device *device) {
    const Backend *backend = device->backend;
    void *first = NULL, *second = NULL;
    must(backend->allocate(device, 1000000, &first));
    TAP_CHECK((uintptr_t)first % CACHE_LINE == 0 && backend->memory_use(device, true).in_use == 1000000);
    backend->deallocate(device, first, 1000000);
    must(backend->allocate(device, 999000, &second));
    tap_ok(second == first, "a freed block serves the next request of about its size");
    backend->deallocate(device, second, 999000);

    bool bounded = true;
    for (size_t bytes = 1; bytes < 64 << 20; bytes += bytes / 16 + 1) {
        must(backend->allocate(device, bytes, &first));
        ((char *)first)[bytes - 1] = 1;
        backend->deallocate(device, first, bytes);
        const MemoryUse use = backend->memory_use(device, false);
        bounded &= use.in_use == 0 && use.reserved <= 2 * use.peak + (32 << 20);
    }
    tap_ok(bounded, "requests of ever new sizes do not pile up");
    backend->trim(device);
    tap_ok(backend->memory_use(device, false).reserved == 0, "trimming gives everything back");

    bk_error *error = backend->allocate(device, SIZE_MAX, &first);
    tap_ok(error && error->code == BK_ERROR_MEMORY, "an impossible size is an error");
    release(error);
    tap_ok(machine_could_hold(1 << 30) && !machine_could_hold((size_t)1 << 46), "the machine's size bounds a block");
}

int main(void) {
    require_backend("cpu");
    Device *device = test_device();
    check_allocator(device);

    Peaks single = {0};
    must(device->backend->measure_peaks(device, BK_F32, &(JobModes){.threads = 1}, &single));
    tap_ok(single.flops_per_second > 1e6 && single.flops_per_second < 1e12 && single.bytes_per_second > 1e6 &&
               single.bytes_per_second < 1e12,
           "one core's peaks are believable (%.3g flops and %.3g bytes a second)", single.flops_per_second,
           single.bytes_per_second);
    return tap_done();
}
