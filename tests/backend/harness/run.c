// Runs a trial on the test device, between guard bytes.
#include <math.h>

#include "base/platform.h"
#include "tests/backend/harness/buffers.h"

enum { GUARD_BYTES = 256 };

typedef struct {
    char *memory;
    size_t lead, bytes; // the contents start after `lead` guard bytes
} Guarded;

typedef struct {
    Guarded *blocks; // one for each Arg, then the workspace and the packed weights
    Arg *args;
    Launch launch;
} Stage;

static size_t total_bytes(const Guarded *block) { return block->lead + block->bytes + GUARD_BYTES; }

static char *place(Guarded *block, const void *contents, size_t bytes, size_t skew) {
    Device *device = test_device();
    *block = (Guarded){.lead = GUARD_BYTES + skew, .bytes = bytes};
    char *image = poisoned(total_bytes(block));
    if (contents)
        memcpy(image + block->lead, contents, bytes);
    must(device->backend->allocate(device, total_bytes(block), (void **)&block->memory));
    must(device->backend->upload(device, block->memory, image, total_bytes(block)));
    free(image);
    return block->memory + block->lead;
}

// Frees the block, and tells whether its guards are whole.
static bool take_back(Guarded *block, void *contents) {
    Device *device = test_device();
    unsigned char *image = poisoned(total_bytes(block));
    must(device->backend->download(device, image, block->memory, total_bytes(block)));
    device->backend->deallocate(device, block->memory, total_bytes(block));
    if (contents)
        memcpy(contents, image + block->lead, block->bytes);
    bool whole = true;
    for (size_t i = 0; i < block->lead + GUARD_BYTES; i++)
        whole &= image[i < block->lead ? i : i + block->bytes] == POISON;
    free(image);
    return whole;
}

static Stage stage_new(const Trial *trial, bool misalign) {
    const int count = trial->arg_count;
    const Kernel *kernel = trial->kernel;
    Stage stage = {.blocks = poisoned((size_t)(count + 2) * sizeof(Guarded)),
                   .args = poisoned((size_t)count * sizeof(Arg))};
    for (int i = 0; i < count; i++) {
        const Buffer *buffer = &trial->buffers[i];
        stage.args[i] = buffer->dtype && buffer->same_as >= 0 ? stage.args[buffer->same_as] : trial->args[i];
        if (!owns_memory(buffer))
            continue;
        const size_t skew = (size_t)((misalign ? buffer->alignment : 0) + buffer->first * dtype_size(buffer->dtype));
        char *start = place(&stage.blocks[i], buffer_start(buffer, buffer->values), buffer_bytes(buffer), skew % 64);
        stage.args[i].pointer = buffer_origin(buffer, start);
    }
    void *workspace = place(&stage.blocks[count], NULL, kernel->workspace_bytes, 0);
    void *packed = place(&stage.blocks[count + 1], NULL, kernel->packed_bytes, 0);
    if (kernel->packed_bytes)
        must(kernel->pack(kernel, stage.args[1].pointer, packed));
    if (kernel->packed_suffices)
        stage.args[1].pointer = NULL;
    stage.launch = (Launch){.args = stage.args, .workspace = workspace, .packed = kernel->packed_bytes ? packed : NULL};
    return stage;
}

// Gives the name of what was damaged, or null.
static const char *stage_free(Stage *stage, const Trial *trial) {
    const int count = trial->arg_count;
    const char *damaged = NULL;
    for (int i = 0; i < count; i++) {
        const Buffer *buffer = &trial->buffers[i];
        if (owns_memory(buffer) && !take_back(&stage->blocks[i], buffer_start(buffer, buffer->result)))
            damaged = buffer->is_output ? "an output" : "an input";
    }
    if (!take_back(&stage->blocks[count], NULL))
        damaged = "the workspace";
    if (!take_back(&stage->blocks[count + 1], NULL))
        damaged = "the packed weights";
    free(stage->blocks);
    free(stage->args);
    return damaged;
}

static bk_error *run_and_wait(const Kernel *kernel, const Launch *launch, int times) {
    for (int i = 0; i < times; i++)
        TRY(kernel->run(kernel, launch));
    return test_device()->backend->synchronize(test_device());
}

// Weights with gaps between them are never unpacked.
static bool unpacks_exactly(const Trial *trial, const void *packed) {
    const Buffer *weights = &trial->buffers[1];
    if (!trial->kernel->unpack || weights->count != view_elements(&trial->job.views[1]))
        return true;
    char *unpacked = poisoned(buffer_bytes(weights));
    trial->kernel->unpack(trial->kernel, packed, buffer_origin(weights, unpacked));
    const bool exact = memcmp(unpacked, buffer_start(weights, weights->values), buffer_bytes(weights)) == 0;
    free(unpacked);
    return exact;
}

bk_error *trial_run(Trial *trial) {
    if (!trial->kernel)
        return fail(BK_ERROR_UNSUPPORTED, "the backend declined the job");
    Stage stage = stage_new(trial, true);
    bk_error *error = run_and_wait(trial->kernel, &stage.launch, 1);
    if (!error && !unpacks_exactly(trial, stage.launch.packed))
        error = fail(BK_ERROR_DEVICE, "unpacking did not give the weights back");
    const char *damaged = stage_free(&stage, trial);
    if (!damaged)
        return error;
    release(error);
    return fail(BK_ERROR_DEVICE, "the kernel wrote beside %s", damaged);
}

double trial_seconds(Trial *trial, double budget) {
    if (!trial->kernel)
        tap_abandon("the backend declined the job");
    const int runs = test_device()->backend->host_memory ? 1 : 20; // a queue hides the cost of launching
    Stage stage = stage_new(trial, false);
    must(run_and_wait(trial->kernel, &stage.launch, 1));
    double best = INFINITY, now = seconds_now();
    const double end = now + budget;
    do {
        const double start = now;
        must(run_and_wait(trial->kernel, &stage.launch, runs));
        now = seconds_now();
        best = fmin(best, (now - start) / runs);
    } while (now < end);
    stage_free(&stage, trial);
    return best;
}
