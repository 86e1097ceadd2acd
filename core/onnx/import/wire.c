// The decoder recurses and allocates as the bytes say, so they are first walked and counted.
#include "core/onnx/import/wire.h"

#include "core/io/file.h"

enum { MAX_DEPTH = 64, MAX_MESSAGES = 2000000, MAX_FIELDS = 16000000 };
enum { VARINT = 0, FIXED_64 = 1, DELIMITED = 2, FIXED_32 = 5 };

typedef struct {
    const uint8_t *start, *end;
    int64_t messages, fields;
} Walk;

static bool read_varint(const uint8_t **at, const uint8_t *end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && *at < end; shift += 7) {
        const uint8_t byte = *(*at)++;
        *value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128)
            return true;
    }
    return false;
}

static bk_error *foreign(const Walk *walk, const uint8_t *at) {
    return fail(BK_ERROR_FORMAT, "it is damaged, or not an ONNX model: byte %td starts no valid field",
                at - walk->start);
}

static bk_error *truncated(const Walk *walk) {
    return fail(BK_ERROR_FORMAT, "it is truncated, or not an ONNX model: its %td bytes end in the middle of a field",
                walk->end - walk->start);
}

// Leaves `*at` at the start of the field's `*length` bytes.
static bk_error *read_field(const Walk *walk, const uint8_t **at, const uint8_t *end, uint64_t *tag, uint64_t *length) {
    const uint8_t *field = *at;
    bool whole = read_varint(at, end, tag);
    const int wire_type = (int)(*tag & 7);
    if (whole && (*tag < 8 || *tag > UINT32_MAX || (wire_type > DELIMITED && wire_type != FIXED_32)))
        return foreign(walk, field);
    if (whole && (wire_type == VARINT || wire_type == DELIMITED))
        whole = read_varint(at, end, length);
    if (wire_type != DELIMITED)
        *length = wire_type == FIXED_64 ? 8 : wire_type == FIXED_32 ? 4 : 0;
    if (whole && *length <= (uint64_t)(end - *at))
        return NULL;
    return end == walk->end && (whole || *at == end) ? truncated(walk) : foreign(walk, field);
}

static bk_error *walk_message(Walk *walk, const ProtobufCMessageDescriptor *type, const uint8_t *at, const uint8_t *end,
                              int depth) {
    if (depth > MAX_DEPTH)
        return fail(BK_ERROR_FORMAT, "its messages nest deeper than the limit of %d", MAX_DEPTH);
    if (++walk->messages > MAX_MESSAGES)
        return fail(BK_ERROR_FORMAT, "it has more than the limit of %d messages", MAX_MESSAGES);
    for (uint64_t seen = 0, tag = 0, length = 0; at < end; at += length) {
        const uint8_t *start = at;
        TRY(read_field(walk, &at, end, &tag, &length));
        if (++walk->fields > MAX_FIELDS)
            return fail(BK_ERROR_FORMAT, "it has more than the limit of %d fields", MAX_FIELDS);
        const ProtobufCFieldDescriptor *field = protobuf_c_message_descriptor_get_field(type, (unsigned)(tag >> 3));
        if (!field || field->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        // No writer gives one message in parts, and merging them would take quadratic time.
        const uint64_t bit = field->label == PROTOBUF_C_LABEL_REPEATED ? 0 : (uint64_t)1 << (field - type->fields);
        if ((tag & 7) != DELIMITED || seen & bit)
            return foreign(walk, start);
        seen |= bit;
        TRY(walk_message(walk, field->descriptor, at, at + length, depth + 1));
    }
    return NULL;
}

// The decoder's memory is one list, which is freed as a whole however far the decoder got.
typedef union Block {
    union Block *next;
    max_align_t alignment;
} Block;

typedef struct {
    Object object;
    Block *blocks;
    bool exhausted;
} Pool;

static void destroy_pool(void *object) {
    for (Block *block = ((Pool *)object)->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    free(object);
}

static const ObjectKind pool_kind = {"messages", destroy_pool};

static void *pool_allocate(void *data, size_t bytes) {
    Pool *pool = data;
    Block *block = malloc(sizeof *block + bytes);
    pool->exhausted |= !block;
    if (!block)
        return NULL;
    block->next = pool->blocks;
    pool->blocks = block;
    return block + 1;
}

static void pool_keep(void *data, void *memory) { (void)data, (void)memory; }

bk_error *check_model_size(uint64_t bytes) {
    if (bytes <= INT32_MAX)
        return NULL;
    return fail(BK_ERROR_FORMAT,
                "it has %" PRIu64
                " bytes, but an ONNX model has less than 2 GiB, with any more weights in external data",
                bytes);
}

// An ONNX model has no mark of its own, but other formats do.
bk_error *check_model_start(const void *start, size_t bytes) {
    return file_refuse_foreign(start, bytes, "an ONNX model");
}

Pb__Model *unpack_model(Scope *scope, const void *data, size_t bytes) {
    if (!scope_check(scope, check_model_start(data, bytes)) || !scope_check(scope, check_model_size(bytes)))
        return NULL;
    Walk walk = {data, (const uint8_t *)data + bytes};
    Pool *pool = scope_own(scope, object_new(&pool_kind, sizeof *pool));
    if (!pool || !scope_check(scope, walk_message(&walk, &pb__model__descriptor, walk.start, walk.end, 1)))
        return NULL;
    Pb__Model *model = pb__model__unpack(&(ProtobufCAllocator){pool_allocate, pool_keep, pool}, bytes, data);
    scope_check_memory(scope, !pool->exhausted);
    REQUIRE(scope, model, BK_ERROR_FORMAT, "it is damaged, or not an ONNX model: a field has the wrong type");
    REQUIRE(scope, model->graph, BK_ERROR_FORMAT, "it is truncated, or not an ONNX model: it has no graph");
    return scope->error ? NULL : model;
}
