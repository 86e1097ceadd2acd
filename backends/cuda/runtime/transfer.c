// Copies between the host and the GPU, and waiting for the queue.
//
// An upload's target may still be read by queued kernels, so the bus cannot write there early. Each piece therefore
// crosses on a stream of its own into a staging slot, while the queue computes, and the queue copies it from there.
#include <stdlib.h>

#include "backends/common/scalar.h"
#include "backends/cuda/gpu.h"

enum { SLOT_BYTES = 4 << 20, MAX_SLOTS = 32 };
// Small uploads skip the slots: the queue itself reads them from a ring of pinned pages.
enum { LARGEST_SMALL = 64 << 10, PAGE_BYTES = 256 << 10, PAGES = 8 };

typedef struct {
    void *pinned;
    CUdeviceptr staged;
    CUevent consumed;
} Slot;

struct Uploader {
    pthread_mutex_t lock;
    CUstream stream;
    CUevent arrived;
    Slot slots[MAX_SLOTS]; // the first `count` have memory, from the longest unused to the latest
    int count;
    char *ring;
    CUevent page_read[PAGES];
    size_t page, page_used;
};

bk_error *uploader_new(Gpu *gpu) {
    void *ring;
    TRY(DRIVER(cuMemHostAlloc, &ring, (size_t)PAGES * PAGE_BYTES, 0));
    Uploader *uploader = gpu->uploader = calloc(1, sizeof *uploader);
    if (!uploader) {
        nv.cuMemFreeHost(ring);
        return out_of_memory();
    }
    uploader->ring = ring;
    for (int i = 0; i < PAGES; i++)
        TRY(DRIVER(cuEventCreate, &uploader->page_read[i], CU_EVENT_DISABLE_TIMING));
    pthread_mutex_init(&uploader->lock, NULL);
    for (int i = 0; i < MAX_SLOTS; i++)
        TRY(DRIVER(cuEventCreate, &uploader->slots[i].consumed, CU_EVENT_DISABLE_TIMING));
    TRY(DRIVER(cuEventCreate, &uploader->arrived, CU_EVENT_DISABLE_TIMING));
    return DRIVER(cuStreamCreate, &uploader->stream, CU_STREAM_NON_BLOCKING);
}

void uploader_trim(Gpu *gpu) {
    LOCKED(&gpu->uploader->lock);
    while (gpu->uploader->count) {
        const Slot *slot = &gpu->uploader->slots[--gpu->uploader->count];
        nv.cuEventSynchronize(slot->consumed);
        nv.cuMemFreeHost(slot->pinned);
        nv.cuMemFree(slot->staged);
    }
}

static bool add_slot(Uploader *uploader) {
    Slot *slot = &uploader->slots[uploader->count];
    if (uploader->count == MAX_SLOTS || nv.cuMemAlloc(&slot->staged, SLOT_BYTES) != CUDA_SUCCESS)
        return false;
    if (nv.cuMemHostAlloc(&slot->pinned, SLOT_BYTES, 0) != CUDA_SUCCESS) {
        nv.cuMemFree(slot->staged);
        return false;
    }
    uploader->count++;
    return true;
}

// Null if there is no memory for even one.
static const Slot *next_slot(Uploader *uploader) {
    const bool oldest_is_free = uploader->count && nv.cuEventQuery(uploader->slots[0].consumed) == CUDA_SUCCESS;
    if (!oldest_is_free && add_slot(uploader))
        return &uploader->slots[uploader->count - 1];
    if (!uploader->count)
        return NULL;
    const Slot oldest = uploader->slots[0];
    memmove(uploader->slots, uploader->slots + 1, (size_t)(uploader->count - 1) * sizeof oldest);
    uploader->slots[uploader->count - 1] = oldest;
    return &uploader->slots[uploader->count - 1];
}

static bk_error *upload_through_ring(Gpu *gpu, CUdeviceptr to, const char *from, size_t bytes) {
    Uploader *uploader = gpu->uploader;
    for (size_t done = 0; done < bytes; done += LARGEST_SMALL) {
        const size_t size = MIN(bytes - done, LARGEST_SMALL);
        if (uploader->page_used + size > PAGE_BYTES) {
            TRY(DRIVER(cuEventRecord, uploader->page_read[uploader->page], gpu->queue));
            TRY(DRIVER(cuEventSynchronize, uploader->page_read[(uploader->page + 1) % PAGES]));
            uploader->page = (uploader->page + 1) % PAGES;
            uploader->page_used = 0;
        }
        void *pinned = memcpy(uploader->ring + uploader->page * PAGE_BYTES + uploader->page_used, from + done, size);
        uploader->page_used += (size_t)round_up((int64_t)size, 64);
        TRY(DRIVER(cuMemcpyHtoDAsync, to + done, pinned, size, gpu->queue));
    }
    return NULL;
}

static bk_error *upload_piece(Gpu *gpu, CUdeviceptr to, const void *from, size_t bytes) {
    Uploader *uploader = gpu->uploader;
    LOCKED(&uploader->lock);
    const Slot *slot = bytes > LARGEST_SMALL ? next_slot(uploader) : NULL;
    if (!slot)
        return upload_through_ring(gpu, to, from, bytes);
    TRY(DRIVER(cuEventSynchronize, slot->consumed));
    memcpy(slot->pinned, from, bytes);
    TRY(DRIVER(cuMemcpyHtoDAsync, slot->staged, slot->pinned, bytes, uploader->stream));
    TRY(DRIVER(cuEventRecord, uploader->arrived, uploader->stream));
    TRY(DRIVER(cuStreamWaitEvent, gpu->queue, uploader->arrived, 0));
    TRY(DRIVER(cuMemcpyDtoDAsync, to, slot->staged, bytes, gpu->queue));
    return DRIVER(cuEventRecord, slot->consumed, gpu->queue);
}

bk_error *gpu_upload(Device *device, void *to, const void *from, size_t bytes) {
    ON_GPU((Gpu *)device);
    for (size_t done = 0; done < bytes; done += SLOT_BYTES)
        TRY(upload_piece((Gpu *)device, (CUdeviceptr)to + done, (const char *)from + done,
                         MIN(bytes - done, SLOT_BYTES)));
    return NULL;
}

bk_error *gpu_synchronize(Device *device) {
    Gpu *gpu = (Gpu *)device;
    ON_GPU(gpu);
    TRY(DRIVER(cuStreamSynchronize, gpu->queue));
    const int64_t limit_plus_one = __atomic_exchange_n(&gpu->fault->limit_plus_one, 0, __ATOMIC_ACQ_REL);
    if (!limit_plus_one)
        return NULL;
    return error_prefix(index_fault(gpu->fault->index, limit_plus_one - 1), "an earlier call on %s", device->name);
}

bool gpu_has_fault(Device *device) {
    return __atomic_load_n(&((Gpu *)device)->fault->limit_plus_one, __ATOMIC_ACQUIRE);
}

bk_error *gpu_download(Device *device, void *to, const void *from, size_t bytes) {
    ON_GPU((Gpu *)device);
    if (bytes)
        TRY(DRIVER(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, ((Gpu *)device)->queue));
    return gpu_synchronize(device);
}
