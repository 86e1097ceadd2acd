#include "core/io/pytorch/formats.h"

#include <stdio.h>

#include "core/io/pytorch/tar.h"
#include "core/io/pytorch/unpickle.h"

#define NOT_PYTORCHS(kind) "it is " kind ", but not one that torch.save wrote"

enum { MAX_KEY = 100, ROW_OF_PICKLES_VERSION = 1001 };

// ---- What is stored outside the pickle ----

// Keys are strings, or in the tar format also integers.
static const char *key_text(TorchFile *torch, const Pickled *key, char digits[MAX_KEY]) {
    if (key->kind == PICKLED_INTEGER)
        snprintf(digits, MAX_KEY, "%" PRId64, key->integer);
    else if (REQUIRE(torch->heap.scope, is_string(key) && key->text.length < MAX_KEY, BK_ERROR_FORMAT,
                     "the key of a storage is not a short string"))
        return key->text.chars;
    return torch->heap.scope->error ? "" : digits;
}

static Pickled *find_stored(TorchFile *torch, const Pickled *key) {
    char digits[MAX_KEY];
    const int position = dict_string_position(torch->keys, key_text(torch, key, digits));
    return position < 0 || torch->heap.scope->error ? NULL : torch->stored.items[position];
}

static Pickled *pickled_tensor(TorchFile *torch, SavedTensor *tensor) {
    Pickled *value = pickled_new(&torch->heap, PICKLED_TENSOR); // None if `tensor` is null, as the scope has failed
    value->tensor = tensor;
    return value;
}

static Pickled *store(TorchFile *torch, const Pickled *key, SavedTensor *tensor) {
    Scope *scope = torch->heap.scope;
    char digits[MAX_KEY];
    Pickled *value = pickled_tensor(torch, tensor);
    const bool is_new = !find_stored(torch, key);
    if (REQUIRE(scope, is_new, BK_ERROR_FORMAT, "it stores two values under one key"))
        scope_check(scope, dict_set_string(torch->keys, key_text(torch, key, digits), ""));
    pickled_append(&torch->heap, &torch->stored, &value, 1);
    return value;
}

// Null if the scope fails.
static const ElementType *storage_type(TorchFile *torch, const Pickled *class) {
    const char *name = class->kind == PICKLED_NAME ? class->text.chars : "", *dot = strrchr(name, '.');
    const ElementType *type = dot ? element_type_named(PYTORCH_STORAGE, dot + 1) : NULL;
    if (dot && strcmp(dot + 1, "UntypedStorage") == 0)
        type = element_type_of(BK_U8);
    heap_spend_bytes(&torch->heap, (int64_t)strlen(name));
    return REQUIRE(torch->heap.scope, type, BK_ERROR_UNSUPPORTED, "it holds a storage of the unknown class \"%.100s\"",
                   name)
               ? type
               : NULL;
}

// A part of a storage that is itself a storage, as old files have.
static SavedTensor *window_of(TorchFile *torch, const SavedTensor *whole, const Pickled *start, const Pickled *count) {
    const Geometry part = {1, pickled_size(&torch->heap, start), {pickled_size(&torch->heap, count)}, {1}};
    SavedTensor *window = whole ? saved_view(&torch->heap, whole, whole->type, &part) : NULL;
    if (window)
        window->role = ROLE_STORAGE;
    return window;
}

// `id` is ("storage", class, key, device, count, window), or ("module", class, file, source) for a module's class.
static Pickled *load_persistent(void *user, Pickled *id) {
    TorchFile *torch = user;
    PickleHeap *heap = &torch->heap;
    const char *kind = pickled_chars(pickled_item(heap, id, 0));
    if (strcmp(kind, "module") == 0)
        return pickled_item(heap, id, 1);
    REQUIRE(heap->scope, strcmp(kind, "storage") == 0, BK_ERROR_FORMAT, "a persistent id is not that of a storage");
    const ElementType *type = storage_type(torch, pickled_item(heap, id, 1));
    const Pickled *key = pickled_item(heap, id, 2), *window = pickled_item(heap, id, 5);
    const int64_t count = pickled_size(heap, pickled_item(heap, id, 4));
    SavedTensor *whole = saved_storage(heap, type, count, pickled_chars(pickled_item(heap, id, 3)));
    if (!whole)
        return &heap->none;
    const Pickled *first = find_stored(torch, key);
    if (!first)
        store(torch, key, whole);
    else if (REQUIRE(heap->scope, first->tensor->storage->bytes == whole->storage->bytes, BK_ERROR_FORMAT,
                     "it gives one storage two sizes"))
        whole->storage = first->tensor->storage;
    if (window->kind != PICKLED_NONE) // (key, start, count)
        whole = window_of(torch, whole, pickled_item(heap, window, 1), pickled_item(heap, window, 2));
    return pickled_tensor(torch, whole);
}

// ---- A zip archive ----

static Stream read_member(TorchFile *torch, int member) {
    const int64_t size = zip_size(torch->zip, member);
    char *bytes = heap_allocate(&torch->heap, size + 1);
    if (bytes)
        zip_read(torch->zip, member, bytes);
    return (Stream){torch->heap.scope, 0, size, .memory = bytes ? bytes : ""};
}

static Pickled *read_zip(TorchFile *torch) {
    Scope *scope = torch->heap.scope;
    const ZipArchive *zip = torch->zip = zip_open(scope, torch->file);
    if (!REQUIRE(scope, zip_find(zip, "constants.pkl") < 0, BK_ERROR_UNSUPPORTED,
                 "it is a TorchScript program. In PyTorch, save its state_dict(), or export it to ONNX") ||
        !REQUIRE(scope, zip_find(zip, "data.pkl") >= 0, BK_ERROR_FORMAT, NOT_PYTORCHS("a zip archive")))
        return &torch->heap.none;
    const int byte_order = zip_find(zip, "byteorder");
    const bool is_big_endian = byte_order >= 0 && strcmp(read_member(torch, byte_order).memory, "big") == 0;
    Stream pickle = read_member(torch, zip_find(zip, "data.pkl"));
    Pickled *value = unpickle(&torch->heap, &pickle, load_persistent, torch);
    for (int i = 0; i < torch->stored.count && !scope->error; i++) {
        SavedStorage *storage = torch->stored.items[i]->tensor->storage;
        char name[2 * MAX_KEY];
        snprintf(name, sizeof name, "data/%s", torch->keys->strings.items[i].name);
        const int member = zip_find(zip, name);
        if (REQUIRE(scope, member >= 0, BK_ERROR_FORMAT, "its archive lacks %s", name))
            REQUIRE(scope, zip_size(zip, member) == storage->bytes, BK_ERROR_FORMAT,
                    "a storage has %" PRId64 " bytes, but its tensors need %" PRId64, zip_size(zip, member),
                    storage->bytes);
        storage->place = member;
        storage->is_big_endian = is_big_endian;
    }
    return value;
}

// ---- A row of pickles: a magic number, a version, the machine, the value and its storages' keys ----

static Pickled *read_pickles(TorchFile *torch) {
    static const char magic[] = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    PickleHeap *heap = &torch->heap;
    Stream stream = {heap->scope, 0, torch->file->size, torch->file};
    const Pickled *first = unpickle(heap, &stream, load_persistent, torch);
    REQUIRE(heap->scope, first->kind == PICKLED_BIG_INTEGER && strcmp(first->text.chars, magic) == 0, BK_ERROR_FORMAT,
            NOT_PYTORCHS("a Python pickle"));
    const Pickled *version = unpickle(heap, &stream, load_persistent, torch);
    REQUIRE(heap->scope, version->kind == PICKLED_INTEGER && version->integer == ROW_OF_PICKLES_VERSION,
            BK_ERROR_FORMAT, NOT_PYTORCHS("a Python pickle"));
    unpickle(heap, &stream, load_persistent, torch); // the format is the same on every machine
    Pickled *value = unpickle(heap, &stream, load_persistent, torch);
    const Pickled *keys = unpickle(heap, &stream, load_persistent, torch);

    // Each storage follows as its count and its values.
    bool keys_match = pickled_count(keys) == torch->stored.count;
    for (int i = 0; i < pickled_count(keys) && keys_match && !heap->scope->error; i++) {
        const Pickled *stored = find_stored(torch, keys->items.items[i]);
        if (!(keys_match = stored && stored->tensor->storage->place < 0))
            break;
        const int64_t count = (int64_t)stream_number(&stream, sizeof count);
        stored->tensor->storage->place = stream.at;
        stream_skip(&stream, stored->tensor->storage->bytes);
        REQUIRE(heap->scope, count == stored->tensor->count, BK_ERROR_FORMAT,
                "a storage has another size than its tensors say");
    }
    REQUIRE(heap->scope, keys_match, BK_ERROR_FORMAT, "its list of storages does not match its tensors");
    return value;
}

// ---- A tar archive ----

static Pickled *expect_stored(TorchFile *torch, const Pickled *key) {
    Pickled *value = find_stored(torch, key);
    return REQUIRE(torch->heap.scope, value, BK_ERROR_FORMAT, "it refers to a tensor or storage that it lacks")
               ? value
               : &torch->heap.none;
}

// Null if the scope fails.
static const SavedTensor *expect_storage(TorchFile *torch, const Pickled *key) {
    const Pickled *value = expect_stored(torch, key);
    return REQUIRE(torch->heap.scope, value->tensor->role == ROLE_STORAGE, BK_ERROR_FORMAT,
                   "it takes a tensor for a storage")
               ? value->tensor
               : NULL;
}

// `id` is a key, or (class, file, source) for a module's class.
static Pickled *load_from_tar(void *user, Pickled *id) {
    TorchFile *torch = user;
    return is_sequence(id) ? pickled_item(&torch->heap, id, 0) : expect_stored(torch, id);
}

// A count, that many of (key, device, class) with their lengths and values, and a list of windows.
static void read_tar_storages(TorchFile *torch, Stream *stream) {
    PickleHeap *heap = &torch->heap;
    for (int64_t n = pickled_size(heap, unpickle(heap, stream, load_from_tar, torch)); n && !heap->scope->error; n--) {
        const Pickled *entry = unpickle(heap, stream, load_from_tar, torch);
        const ElementType *type = storage_type(torch, pickled_item(heap, entry, 2));
        const int64_t count = (int64_t)stream_number(stream, sizeof count);
        stream_has(stream, count);
        SavedTensor *whole = saved_storage(heap, type, count, pickled_chars(pickled_item(heap, entry, 1)));
        if (!whole)
            return;
        whole->storage->place = stream->at;
        stream_skip(stream, whole->storage->bytes);
        store(torch, pickled_item(heap, entry, 0), whole);
    }
    const Pickled *windows = unpickle(heap, stream, load_from_tar, torch);
    for (int i = 0; i < pickled_count(windows) && !heap->scope->error; i++) {
        const Pickled *entry = windows->items.items[i]; // (key, the whole storage's key, start, count)
        const SavedTensor *whole = expect_storage(torch, pickled_item(heap, entry, 1));
        store(torch, pickled_item(heap, entry, 0),
              window_of(torch, whole, pickled_item(heap, entry, 2), pickled_item(heap, entry, 3)));
    }
}

// A count, and that many of (key, the storage's key, class) with their ranks, shapes, strides and offsets.
static void read_tar_tensors(TorchFile *torch, Stream *stream) {
    PickleHeap *heap = &torch->heap;
    for (int64_t n = pickled_size(heap, unpickle(heap, stream, load_from_tar, torch)); n && !heap->scope->error; n--) {
        const Pickled *entry = unpickle(heap, stream, load_from_tar, torch);
        const SavedTensor *storage = expect_storage(torch, pickled_item(heap, entry, 1));
        const uint32_t rank = (uint32_t)stream_number(stream, sizeof(int64_t)); // the upper half is padding
        if (!REQUIRE(heap->scope, rank <= MAX_SAVED_RANK, BK_ERROR_FORMAT, "a tensor has %" PRIu32 " axes", rank))
            return;
        Geometry geometry = {(int)rank};
        stream_read(stream, geometry.shape, rank * (int64_t)sizeof(int64_t));
        stream_read(stream, geometry.strides, rank * (int64_t)sizeof(int64_t));
        geometry.offset = (int64_t)stream_number(stream, sizeof geometry.offset);
        store(torch, pickled_item(heap, entry, 0), saved_view(heap, storage, storage->type, &geometry));
    }
}

static Stream open_tar_member(TorchFile *torch, const char *name) {
    Stream stream = {torch->heap.scope, 0, torch->file->size, torch->file};
    const bool found = tar_seek(&stream, name);
    REQUIRE(stream.scope, found, BK_ERROR_FORMAT, NOT_PYTORCHS("a tar archive") ". Unpack it first");
    return stream;
}

static Pickled *read_tar(TorchFile *torch) {
    Stream stream = open_tar_member(torch, "storages");
    read_tar_storages(torch, &stream);
    stream = open_tar_member(torch, "tensors");
    read_tar_tensors(torch, &stream);
    stream = open_tar_member(torch, "pickle");
    return unpickle(&torch->heap, &stream, load_from_tar, torch);
}

TorchFormat *torch_format_of(const char *start) {
    if (memcmp(start, "PK\3\4", 4) == 0)
        return read_zip;
    if (start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) // the pickle's protocol
        return read_pickles;
    return is_tar(start) ? read_tar : NULL;
}

void torch_read_storage(TorchFile *torch, const SavedStorage *storage, void *to) {
    if (torch->zip)
        zip_read(torch->zip, (int)storage->place, to);
    else
        scope_check(torch->heap.scope, file_read(torch->file, storage->place, to, (size_t)storage->bytes));
}
