// A GPU's channel. NCCL and the driver are opened at run time, and the few declarations needed of them stand here, so
// that the plug-in builds without CUDA.
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/mpi/world.h"
#include "base/platform.h"

#define NCCL_LIBRARY "libnccl.so.2"
enum { OLDEST_NCCL = 21000 }; // the first with bf16 and averages
enum { STREAM_NON_BLOCKING = 1, EVENT_WITHOUT_TIMING = 2 };

typedef struct {
    char bytes[128];
} UniqueId;

static struct {
    int (*ncclGetVersion)(int *version);
    const char *(*ncclGetErrorString)(int status);
    int (*ncclGetUniqueId)(UniqueId *id);
    int (*ncclCommInitRank)(void **ring, int size, UniqueId id, int rank);
    int (*ncclAllReduce)(const void *in, void *out, size_t count, int type, int op, void *ring, void *stream);
    int (*ncclBroadcast)(const void *in, void *out, size_t count, int type, int root, void *ring, void *stream);
    int (*ncclAllGather)(const void *in, void *out, size_t count, int type, void *ring, void *stream);
    int (*cuStreamCreate)(void **stream, unsigned flags);
    int (*cuStreamWaitEvent)(void *stream, void *event, unsigned flags);
    int (*cuEventCreate)(void **event, unsigned flags);
    int (*cuEventRecord)(void *event, void *stream);
} api;

static struct {
    Device *device; // set once the rest is ready
    void *ring, *side_stream, *event;
} gpu;

static bk_error *nccl_error(int status, const char *call) {
    if (!status)
        return NULL;
    return fail(BK_ERROR_DEVICE, "%s failed: %s. NCCL_DEBUG=WARN tells more; each rank needs a GPU of its own", call,
                api.ncclGetErrorString(status));
}

static bk_error *driver_error(int status, const char *call) {
    return status ? fail(BK_ERROR_DEVICE, "%s failed with CUDA error %d", call, status) : NULL;
}

#define NCCL(function, ...) nccl_error(api.function(__VA_ARGS__), #function)
#define DRIVER(function, ...) driver_error(api.function(__VA_ARGS__), #function)

// pip puts NCCL's folder next to cuDNN's, and other installers put both libraries in one.
static void *open_near_cudnn(const char *folder) {
    char origin[PATH_MAX], path[PATH_MAX + 64];
    void *cudnn = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
    if (!cudnn || !opened_library_folder(cudnn, origin))
        return NULL;
    snprintf(path, sizeof path, "%s/%s/" NCCL_LIBRARY, origin, folder);
    return dlopen(path, RTLD_LAZY);
}

static void *open_nccl(void) {
    const char *chosen = trusted_variable("BRIKI_NCCL");
    if (*chosen)
        return dlopen(chosen, RTLD_LAZY);
    void *library = dlopen(NCCL_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    library = library ? library : open_near_cudnn("../../nccl/lib");
    library = library ? library : open_near_cudnn(".");
    return library ? library : dlopen(NCCL_LIBRARY, RTLD_LAZY);
}

static bk_error *find_function(void *library, const char *name, void *slot) {
    void *address = library ? dlsym(library, name) : NULL;
    memcpy(slot, &address, sizeof address);
    return address ? NULL : fail(BK_ERROR_DEVICE, "%s was not found, though collectives on a GPU need it", name);
}

static bk_error *load_libraries(void) {
    void *nccl = open_nccl();
    if (!nccl)
        return fail(BK_ERROR_DEVICE,
                    "collectives on a GPU need " NCCL_LIBRARY ", which is neither beside cuDNN nor on the system's "
                    "library path (%s). Run `pip install nvidia-nccl-cu13`, or name the file in BRIKI_NCCL",
                    dlerror());
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
#define FIND(library, name) TRY(find_function(library, #name, (void *)&api.name))
    FIND(nccl, ncclGetVersion);
    FIND(nccl, ncclGetErrorString);
    FIND(nccl, ncclGetUniqueId);
    FIND(nccl, ncclCommInitRank);
    FIND(nccl, ncclAllReduce);
    FIND(nccl, ncclBroadcast);
    FIND(nccl, ncclAllGather);
    FIND(driver, cuStreamCreate);
    FIND(driver, cuStreamWaitEvent);
    FIND(driver, cuEventCreate);
    FIND(driver, cuEventRecord);
#undef FIND
    int version;
    TRY(NCCL(ncclGetVersion, &version));
    return version >= OLDEST_NCCL ? NULL : fail(BK_ERROR_DEVICE, "NCCL is too old: version 2.10 or later is needed");
}

static bk_error *prepare_alone(Device *device, UniqueId *id) {
    void *queue;
    TRY(load_libraries());
    TRY(device->backend->stream(device, &queue)); // makes the device current
    if (!gpu.side_stream)
        TRY(DRIVER(cuStreamCreate, &gpu.side_stream, STREAM_NON_BLOCKING));
    if (!gpu.event)
        TRY(DRIVER(cuEventCreate, &gpu.event, EVENT_WITHOUT_TIMING));
    return world.member.rank == 0 ? NCCL(ncclGetUniqueId, id) : NULL;
}

// The ranks first tell each other whether they can go on, so that none waits in NCCL for one that cannot.
static bk_error *connect_ranks(Device *device) {
    UniqueId id = {""};
    bk_error *own = prepare_alone(device, &id);
    int32_t failed = own ? world.member.rank : -1;
    bk_error *error =
        host_channel.run(&(Collective){COLLECTIVE_ALL_REDUCE, BK_I32, COMBINE_MAX, .count = 1}, &failed, &failed, NULL);
    if (own) {
        release(error);
        return own;
    }
    TRY(error);
    if (failed >= 0)
        return fail(BK_ERROR_DEVICE, "rank %d could not start NCCL", failed);
    TRY(host_channel.run(&(Collective){COLLECTIVE_BROADCAST, BK_U8, .count = sizeof id}, &id, &id, NULL));
    TRY(NCCL(ncclCommInitRank, &gpu.ring, world.member.size, id, world.member.rank));
    gpu.device = device;
    return NULL;
}

static bk_error *run(const Collective *collective, const void *in, void *out, void *stream) {
    static const int types[DTYPE_LIMIT] = {[BK_F32] = 7, [BK_F64] = 8, [BK_BF16] = 9, [BK_F16] = 6, [BK_I64] = 4,
                                           [BK_I32] = 2, [BK_I8] = 0,  [BK_U8] = 1,   [BK_BOOL] = 1};
    static const int ops[] = {
        [COMBINE_SUM] = 0, [COMBINE_PRODUCT] = 1, [COMBINE_MAX] = 2, [COMBINE_MIN] = 3, [COMBINE_MEAN] = 4};
    // NCCL has no 16-bit integers, so what is only moved goes as bytes.
    const bool combines = collective->kind == COLLECTIVE_ALL_REDUCE;
    const size_t count = (size_t)collective->count * (size_t)(combines ? 1 : dtype_size(collective->dtype));
    const int type = types[combines ? collective->dtype : BK_U8];
    const bool is_any = collective->dtype == BK_BOOL && collective->combine == COMBINE_SUM;
    if (combines)
        return NCCL(ncclAllReduce, in, out, count, type, ops[is_any ? COMBINE_MAX : collective->combine], gpu.ring,
                    stream);
    if (collective->kind == COLLECTIVE_BROADCAST)
        return NCCL(ncclBroadcast, in, out, count, type, collective->root, gpu.ring, stream);
    return NCCL(ncclAllGather, in, out, count, type, gpu.ring, stream);
}

static bk_error *wait_for(void *waiting, void *awaited) {
    TRY(DRIVER(cuEventRecord, gpu.event, awaited));
    return DRIVER(cuStreamWaitEvent, waiting, gpu.event, 0);
}

static bk_error *start(const Collective *collective, void *data, void *stream) {
    TRY(wait_for(gpu.side_stream, stream));
    return run(collective, data, data, gpu.side_stream);
}

static bk_error *finish(void *stream) { return wait_for(stream, gpu.side_stream); }

bk_error *nccl_channel(Device *device, const Channel **channel) {
    static const Channel nccl = {run, start, finish};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    bk_error *error = gpu.device ? NULL : connect_ranks(device);
    if (!error && gpu.device != device)
        error = fail(BK_ERROR_DEVICE, "this rank communicates from %s, so it cannot from %s too", gpu.device->name,
                     device->name);
    pthread_mutex_unlock(&lock);
    *channel = &nccl;
    return error;
}
