#include "core/io/pytorch/output.h"

#include "core/launch/host.h"

void output_tensor(TorchOutput *output, const char *name, const SavedTensor *saved, bool as_bytes) {
    const size_t length = strlen(name);
    heap_spend_bytes(output->heap, sizeof(NamedTensor) + sizeof(Tensor));
    char *copy = heap_allocate(output->heap, (int64_t)length + 1);
    if (copy)
        scope_check_memory(
            output->heap->scope,
            ARRAY_PUSH(&output->tensors, (NamedTensor){memcpy(copy, name, length + 1), saved, as_bytes}));
}

// Sorting by this brings together the views of a storage, and among them the tied ones, which compare equal.
static int compare_views(const void *a, const void *b) {
    const NamedTensor *first = *(NamedTensor *const *)a, *second = *(NamedTensor *const *)b;
    const SavedTensor *x = first->saved, *y = second->saved;
    const int64_t keys[][2] = {
        {x->storage->place, y->storage->place},
        {(intptr_t)x->storage, (intptr_t)y->storage},
        {(intptr_t)x->type, (intptr_t)y->type},
        {x->start, y->start},
        {x->rank, y->rank},
        {first->as_bytes, second->as_bytes},
    };
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    const size_t bytes = (size_t)x->rank * sizeof(int64_t);
    const int by_shape = memcmp(x->shape, y->shape, bytes);
    return by_shape ? by_shape : memcmp(x->strides, y->strides, bytes);
}

static bool fits_a_tensor(const NamedTensor *named) {
    return !named->as_bytes && named->saved->type->dtype && named->saved->rank <= MAX_RANK;
}

static Spec spec_for(const SavedTensor *saved, Device *device) {
    Spec spec = {saved->type->dtype, saved->rank, .device = device};
    memcpy(spec.shape, saved->shape, (size_t)saved->rank * sizeof(int64_t));
    return spec;
}

// `storage` is null on "meta". The result belongs to `scope`.
static Tensor *convert(Scope *scope, NamedTensor *named, const char *storage, const LoadOptions *options) {
    const SavedTensor *saved = named->saved;
    Spec raw = {BK_U8, 1, {saved->count * saved->type->size}, options->device};
    const char *values = storage ? storage + saved->start : NULL;
    if (storage && !lies_densely(saved)) {
        char *gathered = scope_allocate(scope, (size_t)raw.shape[0], 1);
        if (!gathered)
            return NULL;
        gather_values(saved, storage, gathered);
        values = gathered;
    }
    if (named->as_bytes)
        return scope_check(scope, device_open("cpu", &raw.device)) ? tensor_from_host(scope, &raw, values) : NULL;
    Tensor *tensor =
        fits_a_tensor(named) ? tensor_from_elements(scope, saved->type, spec_for(saved, raw.device), values) : NULL;
    named->is_opaque = !tensor;
    return tensor || !options->keeps_opaque ? tensor : tensor_from_host(scope, &raw, values);
}

// Most tensors are all of their storage, and are read straight into their own memory.
static bool read_in_place(TorchFile *torch, NamedTensor *named, Device *device) {
    const SavedTensor *saved = named->saved;
    if (device == &meta_device || !device->backend->host_memory || saved->storage->memory || !saved->count ||
        !fits_a_tensor(named) || saved->type->widen || !lies_densely(saved) ||
        saved->count * saved->type->size != saved->storage->bytes)
        return false;
    const Spec spec = spec_for(saved, device);
    named->tensor = tensor_new(torch->heap.scope, &spec, ROW_MAJOR);
    if (!torch->heap.scope->error)
        torch_read_storage(torch, saved->storage, named->tensor->storage->buffer->data);
    return true;
}

// Gives each of one storage's sorted views a dense copy, which tied views share.
static void read_views(TorchFile *torch, NamedTensor **views, int count, const LoadOptions *options) {
    Scope *scope = torch->heap.scope, held;
    const SavedStorage *storage = views[0]->saved->storage;
    if (!heap_spend_bytes(&torch->heap, storage->bytes))
        return;
    const bool is_read =
        compare_views(&views[0], &views[count - 1]) == 0 && read_in_place(torch, views[0], options->device);
    scope_nest(&held, scope);
    const char *bytes = storage->memory;
    if (!is_read && !bytes && options->device != &meta_device) {
        char *room = scope_allocate(&held, (size_t)storage->bytes, 1);
        if (room)
            torch_read_storage(torch, storage, room);
        bytes = room;
    }
    for (int i = is_read; i < count && !held.error && !scope->error; i++) {
        const SavedTensor *saved = views[i]->saved;
        if (i && compare_views(&views[i - 1], &views[i]) == 0) {
            views[i]->tensor = views[i - 1]->tensor;
            views[i]->is_opaque = views[i - 1]->is_opaque;
        } else if (heap_spend_bytes(&torch->heap,
                                    saved->count * MAX(saved->type->size, dtype_size(saved->type->dtype)))) {
            Scope one; // so that gathered copies do not pile up
            scope_nest(&one, scope);
            Tensor *tensor = convert(&one, views[i], bytes, options);
            views[i]->tensor = tensor && !one.error ? scope_own(scope, retain(tensor)) : NULL;
            scope_check(scope, scope_close(&one));
        }
    }
    scope_check(scope, scope_close(&held));
}

static void put_tensor(TorchOutput *output, int number, const LoadOptions *options) {
    Scope *scope = output->heap->scope;
    const NamedTensor *named = &output->tensors.items[number];
    Text name = {0}, description = {0};
    text_add(&name, "%s", named->name);
    while (!name.failed && dict_get(output->dict, name.chars)) // "a.b" and "a": {"b"} have the same path
        text_add(&name, "#%d", number);
    if (named->is_opaque) {
        text_add(&description, "{\"dtype\": \"%s\", \"shape\": ", named->saved->type->names[PYTORCH_DTYPE]);
        text_add_shape(&description, named->saved);
        text_add(&description, "}");
    }
    if (scope_check_memory(scope, !name.failed && !description.failed)) {
        if (named->is_opaque)
            put_opaque(scope, options, output->dict, name.chars, description.chars, named->tensor);
        else
            scope_check(scope, dict_set(output->dict, name.chars, named->tensor));
    }
    text_free(&name);
    text_free(&description);
}

void output_read_tensors(TorchOutput *output, TorchFile *torch, const LoadOptions *options) {
    Scope *scope = output->heap->scope;
    const int count = output->tensors.count;
    NamedTensor **order = scope_allocate(scope, (size_t)count, sizeof *order);
    if (!order)
        return;
    for (int i = 0; i < count; i++)
        order[i] = &output->tensors.items[i];
    qsort(order, (size_t)count, sizeof *order, compare_views);
    for (int first = 0, end = 0; first < count && !scope->error; first = end) {
        while (end < count && order[end]->saved->storage == order[first]->saved->storage)
            end++;
        read_views(torch, order + first, end - first, options);
    }
    for (int i = 0; i < count && !scope->error; i++)
        put_tensor(output, i, options);
}
