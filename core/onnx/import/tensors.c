// A tensor's values: raw, listed, or in a file beside the model.
#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>

#include "core/io/file.h"
#include "core/launch/elementwise.h"
#include "core/onnx/import/model.h"

enum { MAX_EXTERNAL_COPIES = 4, SPARE_EXTERNAL_BYTES = 64 << 20 };
enum { LARGE_BYTES = 16 << 10 }; // such a tensor is most likely a weight, which the host need not see
enum { TWO_HUGE_PAGES = 4 << 20 };
enum { IN_MESSAGE = -1 };

// A tensor's message, and where it goes.
typedef struct {
    const Pb__Tensor *message;
    int64_t raw_offset; // of its raw values in the stored model, or IN_MESSAGE
    Device *device;     // for a large one. It has host memory
} TensorSource;

// Makes the tensor, and gives the memory that its values are to be read into. Null if it is empty, or the scope fails.
static void *make_room(Scope *scope, const Spec *spec, Tensor **tensor) {
    const bool is_huge = shape_product(spec->shape, spec->rank) * dtype_size(spec->dtype) >= TWO_HUGE_PAGES;
    // Getting fresh pages takes longer than reading into them, above all in a virtual machine. A fill gets them on all
    // threads. Its memory then goes to a storage that has never been written.
    const Tensor *filled =
        is_huge && context_threads(scope->context) > 1 ? tensor_full(scope, spec, ROW_MAJOR, 0) : NULL;
    *tensor = filled && !scope->error ? tensor_on_buffer(scope, spec, filled->storage->buffer)
                                      : tensor_new(scope, spec, ROW_MAJOR);
    return scope->error ? NULL : (*tensor)->storage->buffer->data;
}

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

static bk_error *check_range(Loader *loader, const InputFile *file, size_t offset, size_t bytes) {
    static const char pointer[] = "version https://git-lfs";
    char start[sizeof pointer] = "";
    TRY(file_read(file, 0, start, MIN((size_t)file->size, sizeof start - 1)));
    if (strcmp(start, pointer) == 0) // weights may start like any of the shorter marks
        return file_refuse_foreign(start, sizeof start, "a model's weights");
    if (offset + bytes > (size_t)file->size)
        return fail(BK_ERROR_FORMAT, "it is truncated: it has %" PRId64 " bytes, but the tensor ends at %zu",
                    file->size, offset + bytes);
    return count_external_bytes(loader, file, bytes);
}

static bk_error *read_range(Loader *loader, Scope *scope, const char *path, size_t offset, size_t bytes,
                            const Spec *spec, Tensor **tensor) {
    InputFile file;
    TRY(file_open(path, &file));
    bk_error *error = check_range(loader, &file, offset, bytes);
    void *values = error ? NULL : make_room(scope, spec, tensor);
    if (values)
        error = file_read(&file, (int64_t)offset, values, bytes);
    file_close(&file);
    return error;
}

static Tensor *read_external(Loader *loader, Scope *scope, const Pb__Tensor *tensor, const Spec *spec, size_t bytes) {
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
    Tensor *made = NULL;
    if (path)
        scope_check(scope, error_prefix(read_range(loader, scope, path, offset, bytes, spec, &made),
                                        "external data \"%s\"", location));
    free(path);
    return made;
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

static Tensor *read_raw(Loader *loader, Scope *scope, TensorSource source, const Spec *spec, size_t bytes) {
    const ProtobufCBinaryData *raw = &source.message->raw;
    if (!REQUIRE(scope, raw->len == bytes, BK_ERROR_FORMAT, "it needs %zu bytes, but has %zu", bytes, raw->len))
        return NULL;
    if (source.raw_offset == IN_MESSAGE)
        return tensor_from_host(scope, spec, raw->data);
    Tensor *made;
    void *values = make_room(scope, spec, &made);
    if (values)
        scope_check(scope, read_stored(loader->stored, source.raw_offset, values, bytes));
    return made;
}

static Tensor *read_tensor(Loader *loader, Scope *scope, TensorSource source, Spec spec) {
    const Pb__Tensor *tensor = source.message;
    for (int axis = 0; axis < spec.rank; axis++)
        spec.shape[axis] = tensor->shape[axis];
    if (!check_shape(scope, spec.dtype, spec.rank, spec.shape))
        return NULL;
    const size_t count = (size_t)shape_product(spec.shape, spec.rank), bytes = count * (size_t)dtype_size(spec.dtype);
    spec.device = bytes >= LARGE_BYTES ? source.device : loader->model->host;
    Tensor *made = tensor->is_external ? read_external(loader, scope, tensor, &spec, bytes)
                   : tensor->has_raw   ? read_raw(loader, scope, source, &spec, bytes)
                                     : tensor_from_host(scope, &spec, listed_values(scope, tensor, spec.dtype, count));
    uint8_t *bools = made && !scope->error && spec.dtype == BK_BOOL ? made->storage->buffer->data : NULL;
    for (size_t i = 0; bools && i < count; i++) // kernels count on a bool being 0 or 1
        bools[i] = bools[i] != 0;
    return made;
}

static Tensor *load_from(Loader *loader, Scope *scope, TensorSource source) {
    const Pb__Tensor *tensor = source.message;
    const DType dtype = load_type(loader, tensor->type);
    if (tensor->n_shape > MAX_RANK)
        note_missing(loader, "tensors of more than %d axes", MAX_RANK);
    if (tensor->segment)
        note_missing(loader, "tensors in segments");
    if (!dtype || tensor->n_shape > MAX_RANK || tensor->segment || scope->error)
        return NULL;
    Scope inner;
    scope_nest(&inner, scope);
    Tensor *made = read_tensor(loader, &inner, source, (Spec){dtype, (int)tensor->n_shape});
    if (!inner.error)
        scope_own(scope, retain(made));
    return scope_check(scope, error_prefix(scope_close(&inner), "tensor \"%s\"", or_empty(tensor->name))) ? made : NULL;
}

static Tensor *load_four_bits(Loader *loader, Scope *scope, TensorSource source) {
    const Pb__Tensor *tensor = source.message;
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
    source.message = &as_bytes;
    Tensor *packed = load_from(loader, scope, source);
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

Tensor *load_tensor(Loader *loader, Scope *scope, const Pb__Tensor *tensor) {
    return load_from(loader, scope, (TensorSource){tensor, IN_MESSAGE, loader->model->host});
}

Tensor *load_initializer(Loader *loader, Scope *scope, const Pb__Graph *graph, size_t position) {
    const OnnxModel *model = loader->model;
    const TensorSource source = {graph->initializers[position],
                                 loader->stored && !loader->depth ? loader->stored->raw_offsets[position] : IN_MESSAGE,
                                 model->device->backend->host_memory ? model->device : model->host};
    return (has_four_bits(source.message) ? load_four_bits : load_from)(loader, scope, source);
}
