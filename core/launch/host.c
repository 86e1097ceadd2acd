#include "core/launch/host.h"

#include <math.h>

#include "core/launch/elementwise.h"
#include "core/launch/placement.h"
#include "core/tensor/claims.h"
#include "core/tensor/observer.h"

// A plan takes a plain number as an input of each run, and keeps what it derives from it. New memory it cannot.
static bool is_captured_number(Scope *scope, const Spec *spec, const void *data) {
    return observer_of(scope) && !tracer_of(scope) && data && shape_product(spec->shape, spec->rank) == 1 &&
           (spec->dtype != BK_I64 || fabs(load_float(data, BK_I64, 0)) < 0x1p53);
}

Tensor *tensor_from_host(Scope *scope, const Spec *spec, const void *data) {
    if (is_captured_number(scope, spec, data))
        return tensor_full(scope, spec, ROW_MAJOR, load_float(data, spec->dtype, 0));
    Observer *paused = capture_pause(scope);
    Tensor *tensor = tensor_new(scope, spec, ROW_MAJOR);
    capture_resume(scope, paused);
    const Buffer *buffer = scope->error ? NULL : tensor->storage->buffer;
    if (!buffer || !buffer->data)
        return tensor;
    if (!REQUIRE(scope, data, BK_ERROR_ARGUMENT, "the data of a tensor of shape %s is null", SHAPE_TEXT(spec)) ||
        !scope_check(scope, spec->device->backend->upload(spec->device, buffer->data, data, buffer->bytes)))
        return failed_tensor();
    if (!paused)
        return tensor;
    // The function may change its tensor in place, and each replay must start from these values.
    Tensor *copy = launch_copy(scope, tensor, (Layout){0});
    if (tracer_of(scope))
        tracer_of(scope)->add_constant(scope, copy, tensor);
    return copy;
}

void tensor_read(Scope *scope, Tensor *tensor, void *data) {
    static const char *const action = "reads a tensor's values on the host";
    REQUIRE(scope, !scope->context->observer || !scope->context->observer->tracer, BK_ERROR_UNSUPPORTED,
            "export cannot follow a pass that reads the values of a tensor of shape %s on the host",
            SHAPE_TEXT(tensor));
    if (!capture_permits(scope, action) || !capture_split_for(scope, tensor, action) ||
        !REQUIRE(scope, tensor->device != &meta_device, BK_ERROR_DEVICE, "a tensor on 'meta' has no values to read") ||
        element_count(tensor) == 0)
        return;
    Observer *paused = capture_pause(scope);
    copy_to_host(scope, tensor, data);
    capture_resume(scope, paused);
}

struct bk_loan {
    Object object;
    Storage *storage;
    Buffer *buffer;
};

static void end_loan(void *object) {
    bk_loan *loan = object;
    if (loan->buffer)
        release(device_order(loan->buffer->device, NULL, STREAM_FIRST)); // the borrower's kernels may still be running
    loan->storage->revision++;                                           // the borrower may have written
    loan->storage->loans--;
    release(loan->buffer);
    release(loan->storage);
    free(loan);
}

static const ObjectKind loan_kind = {"loan", end_loan};

bk_loan *tensor_lend(Scope *scope, Tensor *tensor, void **data) {
    if (!capture_interrupt(scope, "lends a tensor's memory to the host") ||
        !REQUIRE(scope, tensor->device != &meta_device, BK_ERROR_DEVICE, "a tensor on 'meta' has no memory"))
        return NULL;
    bk_loan *loan = object_new(&loan_kind, sizeof *loan);
    if (loan) {
        loan->storage = retain(tensor->storage);
        loan->storage->loans++;
    }
    if (!scope_own(scope, loan) || !loan)
        return NULL;
    respect_claims(scope, tensor->storage, true); // the borrower may write
    const bool stays_plain = tensor->storage->stays_plain;
    place_for_reading(scope, tensor);
    tensor->storage->stays_plain = stays_plain;
    storage_lay_out(scope, tensor->storage, tensor->dtype, (Layout){0});
    if (scope->error || !scope_check(scope, device_share_memory(tensor->device)))
        return NULL;
    loan->buffer = storage_buffer(tensor->storage);
    *data = placed_address(scope, &(Placement){loan->buffer, tensor->offset}, tensor->dtype);
    return scope->error ? NULL : loan;
}
