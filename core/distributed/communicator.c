#include "core/distributed/communicator.h"

#include <dlfcn.h>
#include <stdio.h>

#include "base/platform.h"
#include "core/autograd/views.h"
#include "core/distributed/launcher.h"
#include "core/launch/jobs.h"

const ObjectKind communicator_kind = {"communicator"};

enum { DEFAULT_TIMEOUT = 1800 };

static bk_error *join_job(Communicator *communicator) {
    if (!started_by_mpi())
        return NULL;
#ifdef MPI_LIBRARY // a wheel's plug-in cannot link to it, since PyPI allows only the libraries that every system has
    if (!dlopen(MPI_LIBRARY, RTLD_NOW | RTLD_GLOBAL))
        return fail(BK_ERROR_DEVICE,
                    "a launcher started this process, so Briki needs MPI (%s). Install that one, or build Briki from "
                    "its sources for another",
                    dlerror());
#endif
    void *symbol;
    TRY(error_prefix(plugin_open("mpi", TRANSPORT_PLUGIN_SYMBOL, &symbol),
                     "a launcher started this process, so Briki needs MPI. Install it (Debian: libopenmpi-dev), and "
                     "build Briki again"));
    const Transport *transport = symbol;
    if (strcmp(transport->version, BK_VERSION) != 0)
        return fail(BK_ERROR_DEVICE, "the mpi plug-in has version %s, but the library " BK_VERSION ". Build both again",
                    transport->version);
    const bool threads_chosen = getenv("BRIKI_NUM_THREADS") || cpu_thread_count() != allowed_cores();
    transport->set_timeout(DEFAULT_TIMEOUT);
    TRY(transport->join(&communicator->member));
    communicator->transport = transport;
    if (threads_chosen)
        return NULL;
    const int share = allowed_cores() / communicator->member.core_sharers;
    return cpu_set_thread_count(MAX(share, 1));
}

const Communicator *communicator_open(Scope *scope, Attrs attrs) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static Communicator only = {{&communicator_kind, IMMORTAL}, {.size = 1, .local_size = 1}};
    static atomic_bool joined;
    Attr resolved[MAX_ATTRS];
    attrs = attrs_resolve(scope, SCHEMA({"timeout", ATTR_FLOAT, ATTR_OPTIONAL | ATTR_POSITIVE}), attrs, resolved);
    if (!joined && !scope->error) {
        pthread_mutex_lock(&lock);
        joined = (only.transport || scope_check(scope, join_job(&only))) &&
                 scope_check(scope, check_all_joined(only.member.size));
        pthread_mutex_unlock(&lock);
    }
    if (scope->error)
        return NULL;
    if (only.transport && attr_given(attrs, "timeout"))
        only.transport->set_timeout(attr_float(attrs, "timeout"));
    return &only;
}

bk_error *communicator_device(const Communicator *communicator, const char *name, Device **device) {
    return device_open_in_turn(name, communicator->member.local_rank, device);
}

typedef enum { RUN, START, FINISH } Phase;

typedef struct {
    Kernel kernel;
    const Channel *channel;
    Collective collective;
    Phase phase;
    int out; // its position among the Args
} CollectiveKernel;

static const ObjectKind collective_kernel_kind = {"collective", free};

static bk_error *run_collective(const Kernel *kernel, const Launch *launch) {
    const CollectiveKernel *own = (const CollectiveKernel *)kernel;
    if (own->phase == RUN)
        return own->channel->run(&own->collective, launch->args[0].pointer, launch->args[own->out].pointer,
                                 launch->stream);
    if (own->phase == START)
        return own->channel->start(&own->collective, launch->args[0].pointer, launch->stream);
    return own->channel->finish(launch->stream);
}

static void launch_phase(Scope *scope, const Transport *transport, Collective collective, Phase phase, Tensor *in,
                         Tensor *out) {
    static const char *const names[] = {"all-reduce", "broadcast", "all-gather"};
    if (scope->error || out->device == &meta_device)
        return;
    CollectiveKernel *own = scope_own(scope, object_new(&collective_kernel_kind, sizeof *own));
    if (!own || !scope_check(scope, transport->channel(out->device, &own->channel)))
        return;
    collective.dtype = in->dtype;
    collective.count = element_count(in);
    own->kernel.run = run_collective;
    snprintf(own->kernel.algorithm, sizeof own->kernel.algorithm, "%s %s%s",
             out->device->backend->host_memory ? "MPI" : "NCCL", phase == FINISH ? "wait" : names[collective.kind],
             phase == START ? ", overlapped" : "");
    own->collective = collective;
    own->phase = phase;
    own->out = in != out;
    // Never part of a CUDA graph: NCCL wants all ranks to record a collective together, but each rank records its
    // graphs again whenever its own shapes or addresses call for it.
    launch_external(scope, &own->kernel, sizeof *own, false, (Tensors){&in, own->out}, TENSORS(out));
}

void launch_collective(Scope *scope, const Communicator *communicator, Collective collective, Tensor *in, Tensor *out) {
    if (communicator->transport)
        launch_phase(scope, communicator->transport, collective, RUN, in, out);
    else if (in != out)
        assign(scope, out, detach(scope, in));
}

void start_collective(Scope *scope, const Communicator *communicator, Collective collective, Tensor *data) {
    launch_phase(scope, communicator->transport, collective, START, data, data);
}

void finish_collectives(Scope *scope, const Communicator *communicator, Tensor *data) {
    launch_phase(scope, communicator->transport, (Collective){0}, FINISH, data, data);
}
