#include "core/io/safetensors.h"

#include <stdio.h>

#include "core/io/header.h"
#include "core/io/json.h"
#include "core/launch/host.h"
#include "core/launch/placement.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "values are copied as they lie in the file");

// A GPU's tensors pass through host memory in pieces of this size.
enum { STAGING_BYTES = 16 << 20 };

// The name under which `seen` first met this very view of memory, or null if that is now.
static const char *first_name(Scope *scope, Dict *seen, const DictEntry *item) {
    const Tensor *tensor = item->tensor;
    char view[64 + 2 * sizeof(ListText)];
    snprintf(view, sizeof view, "%p %" PRId64 " %s %s", (void *)tensor->storage, tensor->offset, SHAPE_TEXT(tensor),
             LIST_TEXT(tensor->strides, tensor->rank));
    const char *first = dict_get_string(seen, view);
    if (!first)
        scope_check(scope, dict_set_string(seen, view, item->name));
    return first;
}

static Header header_of(Scope *scope, const Dict *dict) {
    const int count = dict->tensors.count;
    Entry *entries = scope_allocate(scope, (size_t)count + 1, sizeof *entries);
    Dict *seen = scope_own(scope, dict_new());
    for (int i = 0; i < count && !scope->error; i++) {
        const DictEntry *item = &dict->tensors.items[i];
        if (REQUIRE(scope, item->tensor->device != &meta_device, BK_ERROR_DEVICE,
                    "\"%s\" is on 'meta', where it has no values", item->name))
            entries[i] = (Entry){item->name, spec_of(item->tensor), .tied_to = first_name(scope, seen, item),
                                 .type = element_type_of(item->tensor->dtype)};
    }
    // Wide types go first, so that every tensor is aligned for readers that map the file.
    int64_t end = 0;
    for (int size = 8; size; size /= 2)
        for (int i = 0; i < count && !scope->error; i++) {
            if (dtype_size(entries[i].spec.dtype) != size)
                continue;
            entries[i].begin = end;
            if (__builtin_add_overflow(end, size * element_count(dict->tensors.items[i].tensor), &end))
                refuse(scope, BK_ERROR_SHAPE, "the size of the tensors overflows 64 bits");
            entries[i].end = end;
        }
    return (Header){entries, scope->error ? 0 : count, dict};
}

static void write_values(Scope *scope, const OutputFile *file, Tensor *tensor) {
    Device *device = tensor->device;
    const size_t bytes = (size_t)(element_count(tensor) * dtype_size(tensor->dtype));
    if (!bytes)
        return;
    const Placement place = place_dense(scope, tensor, ROW_MAJOR);
    const char *values = placed_address(scope, &place, tensor->dtype);
    if (!values)
        return;
    if (device->backend->host_memory) {
        scope_check(scope, file_write(file, values, bytes));
        return;
    }
    char *staging = scope_allocate(scope, MIN(bytes, STAGING_BYTES), 1);
    for (size_t done = 0; done < bytes && !scope->error; done += STAGING_BYTES) {
        const size_t count = MIN(bytes - done, STAGING_BYTES);
        if (scope_check(scope, device->backend->download(device, staging, values + done, count)))
            scope_check(scope, file_write(file, staging, count));
    }
}

static void write_file(Scope *scope, const Dict *dict, const Header *header, const Text *json, const char *path) {
    const Entry **order = entries_in_file_order(scope, header);
    const uint64_t length = json->length;
    OutputFile file;
    if (scope->error || !scope_check(scope, file_begin(path, &file)))
        return;
    bk_error *error = file_write(&file, &length, HEADER_LENGTH_BYTES);
    error = error ? error : file_write(&file, json->chars, json->length);
    for (int i = 0; i < header->count && !error; i++) {
        Scope one; // so that dense copies do not pile up
        scope_nest(&one, scope);
        write_values(&one, &file, dict_get(dict, order[i]->name));
        error = scope_close(&one);
    }
    scope_check(scope, file_finish(&file, error));
}

void safetensors_save(Scope *scope, const Dict *dict, const char *path) {
    if (!interrupt_capture_for_file(scope))
        return;
    Text json = {0};
    const Header header = header_of(scope, dict);
    if (!scope->error)
        header_format(scope, &header, &json);
    write_file(scope, dict, &header, &json, path);
    text_free(&json);
    scope->error = error_prefix(scope->error, "cannot save %s", path);
}

static bk_error *read_header_length(const InputFile *file, uint64_t *length) {
    unsigned char start[32] = {0};
    const size_t count = (size_t)MIN(file->size, (int64_t)sizeof start);
    TRY(file_read(file, 0, start, count));
    memcpy(length, start, HEADER_LENGTH_BYTES);
    const bool opens = start[HEADER_LENGTH_BYTES] == '{';
    if (!opens || *length > UINT32_MAX)
        TRY(file_refuse_foreign(start, count, "a safetensors file"));
    if (count <= HEADER_LENGTH_BYTES)
        return fail(BK_ERROR_FORMAT, "it has only %zu bytes, so it is truncated or not a safetensors file", count);
    if (!opens)
        return fail(BK_ERROR_FORMAT, "it is not a safetensors file%s",
                    start[0] == 8 && start[1] < 32 ? ". It may be an ONNX model, which has a loader of its own" : "");
    if (*length > MAX_JSON_BYTES)
        return fail(BK_ERROR_FORMAT, "the header claims %" PRIu64 " bytes, which is over the limit of %d", *length,
                    MAX_JSON_BYTES);
    if ((int64_t)*length > file->size - HEADER_LENGTH_BYTES)
        return fail(BK_ERROR_FORMAT, "the file is truncated: it has %" PRId64 " bytes, but its header takes %" PRIu64,
                    file->size, *length);
    return NULL;
}

static Tensor *read_values(Scope *scope, const InputFile *file, int64_t offset, const Spec *spec) {
    Tensor *tensor = tensor_new(scope, spec, ROW_MAJOR);
    const Buffer *buffer = scope->error ? NULL : tensor->storage->buffer;
    if (!buffer || !buffer->data)
        return tensor;
    if (spec->device->backend->host_memory) {
        scope_check(scope, file_read(file, offset, buffer->data, buffer->bytes));
        return tensor;
    }
    unsigned char *staging = scope_allocate(scope, MIN(buffer->bytes, STAGING_BYTES), 1);
    for (size_t done = 0; done < buffer->bytes && !scope->error; done += STAGING_BYTES) {
        const size_t count = MIN(buffer->bytes - done, STAGING_BYTES);
        if (scope_check(scope, file_read(file, offset + (int64_t)done, staging, count)))
            scope_check(scope,
                        spec->device->backend->upload(spec->device, (char *)buffer->data + done, staging, count));
    }
    return tensor;
}

// Null if it is opaque.
static Tensor *read_tensor(Scope *scope, const InputFile *file, int64_t offset, const Entry *entry) {
    if (!entry->type || !entry->type->dtype)
        return NULL;
    if (!entry->type->widen)
        return read_values(scope, file, offset, &entry->spec);
    const size_t bytes = entry->spec.device == &meta_device ? 0 : (size_t)(entry->end - entry->begin);
    void *narrow = scope_allocate(scope, bytes, 1);
    if (narrow)
        scope_check(scope, file_read(file, offset, narrow, bytes));
    return tensor_from_elements(scope, entry->type, entry->spec, narrow);
}

// Another program may have changed one of two tied tensors and kept the metadata, so the values have the last word.
static bool still_tied(Scope *scope, Tensor *first, Tensor *second) {
    if (scope->error || !first || first->dtype != second->dtype || !has_shape(first, second->rank, second->shape) ||
        first->device == &meta_device)
        return false;
    const size_t bytes = (size_t)(element_count(first) * dtype_size(first->dtype));
    char *values = scope_allocate(scope, 2, bytes + 1);
    if (!values)
        return false;
    tensor_read(scope, first, values);
    tensor_read(scope, second, values + bytes);
    return memcmp(values, values + bytes, bytes) == 0;
}

void safetensors_read(Scope *scope, const InputFile *file, const LoadOptions *options, Dict *dict) {
    uint64_t length = 0;
    if (scope->error || !scope_check(scope, read_header_length(file, &length)))
        return;
    const int64_t start = HEADER_LENGTH_BYTES + (int64_t)length;
    char *json = scope_allocate(scope, length + 1, 1);
    if (json)
        scope_check(scope, file_read(file, HEADER_LENGTH_BYTES, json, length));
    const Header header = header_parse(scope, json, length, file->size - start);
    for (int i = 0; i < header.count && !scope->error; i++) {
        Entry *entry = &header.entries[i];
        entry->spec.device = options->device;
        Scope one;
        scope_nest(&one, scope);
        Tensor *tensor = read_tensor(&one, file, start + entry->begin, entry);
        Tensor *first = entry->tied_to ? dict_get(dict, entry->tied_to) : NULL;
        const Spec raw = {BK_U8, 1, {entry->end - entry->begin}, options->device};
        if (tensor)
            dict_put(&one, dict, still_tied(&one, first, tensor) ? first : tensor, "%s", entry->name);
        else
            put_opaque(&one, options, dict, entry->name, entry->description,
                       options->keeps_opaque ? read_values(&one, file, start + entry->begin, &raw) : NULL);
        scope_check(scope, scope_close(&one));
    }
    if (!scope->error)
        scope_check(scope, dict_merge(dict, "", header.metadata));
}
