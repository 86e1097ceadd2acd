#include "core/tensor/loan.h"

#include "core/device.h"
#include "core/launch/placement.h"
#include "core/plan/capture/capture.h"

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
    const bool stays_plain = tensor->storage->stays_plain;
    place_for_reading(scope, tensor);
    tensor->storage->stays_plain = stays_plain;
    storage_lay_out(scope, tensor->storage, tensor->dtype, (Layout){0});
    if (scope->error)
        return NULL;
    loan->buffer = storage_buffer(tensor->storage);
    *data = loan->buffer->data ? (char *)loan->buffer->data + tensor->offset * dtype_size(tensor->dtype) : NULL;
    return loan;
}
