// A tensor's values: raw, listed, or in a file beside the model.
#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>

#include "core/io/file.h"
#include "core/onnx/import/model.h"

enum { MAX_EXTERNAL_COPIES = 4, SPARE_EXTERNAL_BYTES = 64 << 20 };

static const char *external_entry(const Pb__Tensor *tensor, const char *key) {
    for (size_t i = 0; i < tensor->n_external; i++)
        if (strcmp(or_empty(tensor->external[i]->key), key) == 0)
            return or_empty(tensor->external[i]->value);
    return NULL;
}

static size_t external_number(Scope *scope, const Pb__Tensor *tensor, const char *key, size_t fallback) {
    const char *text = external_entry(tensor, key);
    if (!text || !REQUIRE(scope, *text && strlen(text) < 19 && !text[strspn(text, "0123456789")], BK_ERROR_FORMAT,
                          "its external %s is \"%.40s\", which is no count of bytes", key, text))
        return fallback;
    return (size_t)strtoll(text, NULL, 10);
}

// Both paths are free of links.
static bool lies_within(const char *path, const char *folder) {
    const size_t length = strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || length == 1);
}

// Links must lead to the model's folder too, or to that of the file which the model links to, as in a download cache.
static char *find_external(Scope *scope, const char *model, const char *location) {
    char *copy = strdup(model), *real_model = realpath(model, NULL), *found = NULL;
    char *folder = copy ? realpath(dirname(copy), NULL) : NULL;
    Text path = {0};
    text_add(&path, "%s/%s", or_empty(folder), location);
    if (folder && real_model && !path.failed)
        found = realpath(path.chars, NULL);
    if (!found && (errno == ENOMEM || path.failed || !copy))
        scope_check(scope, out_of_memory());
    REQUIRE(scope, found, BK_ERROR_IO, "cannot find its external data \"%s\" beside the model: %s", location,
            strerror(errno));
    if (!REQUIRE(scope, lies_within(found, folder) || lies_within(found, dirname(real_model)), BK_ERROR_FORMAT,
                 "its external data \"%s\" is outside the model's folder", location)) {
        free(found);
        found = NULL;
    }
    text_free(&path);
    free(folder);
    free(real_model);
    free(copy);
    return found;
}

static bool climbs(const char *location) {
    for (const char *at = location; (at = strstr(at, "..")); at++)
        if ((at == location || at[-1] == '/') && (!at[2] || at[2] == '/'))
            return true;
    return *location == '/';
}

// Tensors that name the same bytes each get a copy, to train apart. Without a limit, a small file could fill the
// memory.
static bk_error *count_external_bytes(Loader *loader, const InputFile *file, size_t bytes) {
    struct stat status;
    char identity[48]; // not the path, since a file may have many
    if (fstat(file->descriptor, &status) != 0)
        return fail(BK_ERROR_IO, "%s", strerror(errno));
    snprintf(identity, sizeof identity, "%jx %jx", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    if (!dict_get_string(loader->files, identity)) {
        TRY(dict_set_string(loader->files, identity, ""));
        loader->file_bytes += (double)file->size;
    }
    loader->external_bytes += (int64_t)bytes;
    if ((double)loader->external_bytes > MAX_EXTERNAL_COPIES * loader->file_bytes + SPARE_EXTERNAL_BYTES)
        return fail(BK_ERROR_FORMAT,
                    "tensors name the same bytes so often that they pass the limit of %d times their files' size plus "
                    "%d MiB",
                    MAX_EXTERNAL_COPIES, SPARE_EXTERNAL_BYTES >> 20);
    return NULL;
}

static bk_error *read_open_range(Loader *loader, Scope *scope, const InputFile *file, size_t offset, size_t bytes,
                                 void **values) {
    static const char pointer[] = "version https://git-lfs";
    char start[sizeof pointer] = "";
    TRY(file_read(file, 0, start, MIN((size_t)file->size, sizeof start - 1)));
    if (strcmp(start, pointer) == 0) // weights may start like any of the shorter marks
        return file_refuse_foreign(start, sizeof start, "a model's weights");
    if (offset + bytes > (size_t)file->size)
        return fail(BK_ERROR_FORMAT, "it is truncated: it has %" PRId64 " bytes, but the tensor ends at %zu",
                    file->size, offset + bytes);
    TRY(count_external_bytes(loader, file, bytes));
    *values = scope_allocate(scope, bytes, 1);
    return *values ? file_read(file, (int64_t)offset, *values, bytes) : NULL;
}

static bk_error *read_range(Loader *loader, Scope *scope, const char *path, size_t offset, size_t bytes,
                            void **values) {
    InputFile file;
    TRY(file_open(path, &file));
    bk_error *error = read_open_range(loader, scope, &file, offset, bytes, values);
    file_close(&file);
    return error;
}

static const void *external_values(Loader *loader, Scope *scope, const Pb__Tensor *tensor, size_t bytes) {
    const char *location = external_entry(tensor, "location");
    const size_t offset = external_number(scope, tensor, "offset", 0);
    const size_t length = external_number(scope, tensor, "length", bytes);
    if (!REQUIRE(scope, location && *location, BK_ERROR_FORMAT, "its external data has no location") ||
        !REQUIRE(scope, !climbs(location), BK_ERROR_FORMAT, "its external data \"%s\" is outside the model's folder",
                 location) ||
        !REQUIRE(scope, loader->path, BK_ERROR_ARGUMENT,
                 "its values are in the file \"%s\". Load the model from its path, not from bytes", location) ||
        !REQUIRE(scope, length == bytes, BK_ERROR_FORMAT, "it needs %zu bytes, but has %zu", bytes, length))
        return NULL;
    char *path = find_external(scope, loader->path, location);
    void *values = NULL;
    if (path)
        scope_check(scope, error_prefix(read_range(loader, scope, path, offset, bytes, &values), "external data \"%s\"",
                                        location));
    free(path);
    return values;
}

static const void *listed_values(Scope *scope, const Pb__Tensor *tensor, DType dtype, size_t count) {
    const size_t given = dtype == BK_F32   ? tensor->n_floats
                         : dtype == BK_F64 ? tensor->n_doubles
                         : dtype == BK_I64 ? tensor->n_wide
                                           : tensor->n_narrow;
    if (!REQUIRE(scope, given == count, BK_ERROR_FORMAT, "it needs %zu values, but has %zu", count, given))
        return NULL;
    if (dtype_size(dtype) == 8)
        return dtype == BK_F64 ? (const void *)tensor->doubles : tensor->wide;
    if (dtype_size(dtype) == 4)
        return dtype == BK_F32 ? (const void *)tensor->floats : tensor->narrow;
    void *values = scope_allocate(scope, count, (size_t)dtype_size(dtype));
    for (size_t i = 0; values && i < count; i++)
        if (dtype_is_float(dtype))
            ((uint16_t *)values)[i] = (uint16_t)tensor->narrow[i];
        else
            store_int(values, dtype, (int64_t)i, tensor->narrow[i]);
    return values;
}

// Kernels count on a bool being 0 or 1.
static const void *as_bools(Scope *scope, const uint8_t *bytes, size_t count) {
    uint8_t *bools = scope_allocate(scope, count, 1);
    for (size_t i = 0; bools && i < count; i++)
        bools[i] = bytes[i] != 0;
    return bools;
}

static Tensor *read_tensor(Loader *loader, Scope *scope, const Pb__Tensor *tensor, Spec spec) {
    for (int axis = 0; axis < spec.rank; axis++)
        spec.shape[axis] = tensor->shape[axis];
    if (!check_shape(scope, spec.dtype, spec.rank, spec.shape))
        return NULL;
    const size_t count = (size_t)shape_product(spec.shape, spec.rank), bytes = count * (size_t)dtype_size(spec.dtype);
    const void *values = tensor->raw.data;
    if (tensor->is_external)
        values = external_values(loader, scope, tensor, bytes);
    else if (!tensor->has_raw)
        values = listed_values(scope, tensor, spec.dtype, count);
    else
        REQUIRE(scope, tensor->raw.len == bytes, BK_ERROR_FORMAT, "it needs %zu bytes, but has %zu", bytes,
                tensor->raw.len);
    return tensor_from_host(scope, &spec, spec.dtype == BK_BOOL ? as_bools(scope, values, count) : values);
}

Tensor *load_tensor(Loader *loader, Scope *scope, const Pb__Tensor *tensor) {
    const DType dtype = load_type(loader, tensor->type);
    if (tensor->n_shape > MAX_RANK)
        note_missing(loader, "tensors of more than %d axes", MAX_RANK);
    if (tensor->segment)
        note_missing(loader, "tensors in segments");
    if (!dtype || tensor->n_shape > MAX_RANK || tensor->segment || scope->error)
        return NULL;
    Scope inner;
    scope_nest(&inner, scope);
    const Spec spec = {dtype, (int)tensor->n_shape, .device = loader->model->host};
    Tensor *made = read_tensor(loader, &inner, tensor, spec);
    if (!inner.error)
        scope_own(scope, retain(made));
    return scope_check(scope, error_prefix(scope_close(&inner), "tensor \"%s\"", or_empty(tensor->name))) ? made : NULL;
}

Tensor *load_four_bits(Loader *loader, Scope *scope, const Pb__Tensor *tensor) {
    if (tensor->n_shape > MAX_RANK) {
        note_missing(loader, "tensors of more than %d axes", MAX_RANK);
        return NULL;
    }
    Spec spec = {tensor->type == PB_INT4 ? BK_I8 : BK_U8, (int)tensor->n_shape, .device = loader->model->host};
    for (int axis = 0; axis < spec.rank; axis++)
        spec.shape[axis] = tensor->shape[axis];
    if (!check_shape(scope, spec.dtype, spec.rank, spec.shape))
        return NULL;
    const int64_t count = shape_product(spec.shape, spec.rank);
    Pb__Tensor as_bytes = *tensor;
    as_bytes.type = onnx_type_of(BK_U8);
    as_bytes.n_shape = 1;
    as_bytes.shape = &(int64_t){divide_up(count, 2)};
    Tensor *packed = load_tensor(loader, scope, &as_bytes);
    int8_t *values = packed ? scope_allocate(scope, (size_t)count, 1) : NULL;
    if (!values)
        return NULL;
    tensor_read(scope, packed, values);
    for (int64_t i = count - 1; i >= 0; i--) { // backwards, so that no byte is overwritten before it is read
        const int bits = (uint8_t)values[i / 2] >> (i % 2 * 4) & 15;
        values[i] = (int8_t)(spec.dtype == BK_I8 && bits >= 8 ? bits - 16 : bits);
    }
    return tensor_from_host(scope, &spec, values);
}
