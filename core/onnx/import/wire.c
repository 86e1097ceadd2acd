// The decoder recurses and allocates as the bytes say, so they are first walked, counted and copied.
#include "core/onnx/import/wire.h"

enum { MAX_DEPTH = 64, MAX_MESSAGES = 2000000, MAX_FIELDS = 16000000 };
enum { VARINT = 0, FIXED_64 = 1, DELIMITED = 2, FIXED_32 = 5 };
enum { LONGEST_HEADER = 20, WINDOW_BYTES = 4096 };
enum { INITIALIZER_DEPTH = 3 }; // a model, its graph, and that graph's tensors

// Offsets count from the start of the stored model.
typedef struct {
    int64_t start, end;
} Span;

typedef struct {
    uint64_t tag;
    int64_t start, tag_end;
    Span contents;
} Field;

typedef struct {
    const StoredModel *stored;
    bool leaves_values;
    ARRAY(Span) values; // if so, those of each initializer
    Text copy;          // all the rest, for the decoder
    int64_t messages, fields;
    Span seen; // what the window holds
    uint8_t window[WINDOW_BYTES];
} Walk;

bk_error *read_stored(const StoredModel *stored, int64_t offset, void *to, size_t bytes) {
    if (stored->file)
        return file_read(stored->file, offset, to, bytes);
    if (bytes)
        memcpy(to, stored->memory + offset, bytes);
    return NULL;
}

// Moves the window on, unless it holds any header that starts at `at`.
static bk_error *look_at(Walk *walk, int64_t at) {
    if (MIN(at + LONGEST_HEADER, walk->stored->size) <= walk->seen.end)
        return NULL;
    walk->seen = (Span){at, MIN(at + WINDOW_BYTES, walk->stored->size)};
    return read_stored(walk->stored, at, walk->window, (size_t)(walk->seen.end - at));
}

static bk_error *copy_span(Walk *walk, Span span) {
    for (int64_t at = span.start, end; at < span.end; at = end) {
        TRY(look_at(walk, at));
        end = MIN(span.end, walk->seen.end);
        text_add_bytes(&walk->copy, walk->window + (at - walk->seen.start), (size_t)(end - at));
    }
    return walk->copy.failed ? out_of_memory() : NULL;
}

static bool read_varint(const Walk *walk, int64_t *at, int64_t end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && *at < end; shift += 7) {
        const uint8_t byte = walk->window[(*at)++ - walk->seen.start];
        *value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128)
            return true;
    }
    return false;
}

// Gives a field whose header was copied up to `header_end` the length of what has been copied since. The new number
// takes as many bytes as the old, so nothing moves.
static void correct_length(Walk *walk, const Field *field, size_t header_end) {
    size_t length = walk->copy.length - header_end;
    for (size_t at = header_end - (size_t)(field->contents.start - field->tag_end); at < header_end; at++, length >>= 7)
        walk->copy.chars[at] = (char)((length & 127) | (at + 1 < header_end ? 128 : 0));
}

static bk_error *foreign(const Field *field) {
    return fail(BK_ERROR_FORMAT, "it is damaged, or not an ONNX model: byte %" PRId64 " starts no valid field",
                field->start);
}

static bk_error *truncated(const Walk *walk) {
    return fail(BK_ERROR_FORMAT,
                "it is truncated, or not an ONNX model: its %" PRId64 " bytes end in the middle of a field",
                walk->stored->size);
}

static bk_error *read_field(Walk *walk, int64_t at, int64_t end, Field *field) {
    TRY(look_at(walk, at));
    field->start = at;
    bool whole = read_varint(walk, &at, end, &field->tag);
    field->tag_end = at;
    const int wire_type = (int)(field->tag & 7);
    if (whole && (field->tag < 8 || field->tag > UINT32_MAX || (wire_type > DELIMITED && wire_type != FIXED_32)))
        return foreign(field);
    uint64_t length = 0;
    if (whole && (wire_type == VARINT || wire_type == DELIMITED))
        whole = read_varint(walk, &at, end, &length);
    if (wire_type != DELIMITED)
        length = wire_type == FIXED_64 ? 8 : wire_type == FIXED_32 ? 4 : 0;
    if (!whole || length > (uint64_t)(end - at))
        return end == walk->stored->size && (whole || at == end) ? truncated(walk) : foreign(field);
    field->contents = (Span){at, at + (int64_t)length};
    return NULL;
}

static bk_error *walk_message(Walk *walk, const ProtobufCMessageDescriptor *type, Span span, int depth) {
    if (depth > MAX_DEPTH)
        return fail(BK_ERROR_FORMAT, "its messages nest deeper than the limit of %d", MAX_DEPTH);
    if (++walk->messages > MAX_MESSAGES)
        return fail(BK_ERROR_FORMAT, "it has more than the limit of %d messages", MAX_MESSAGES);
    const bool leaves_values = walk->leaves_values && type == &pb__tensor__descriptor && depth == INITIALIZER_DEPTH;
    if (leaves_values && !ARRAY_PUSH(&walk->values, (Span){0}))
        return out_of_memory();
    uint64_t seen = 0;
    for (Field field = {.contents.end = span.start}; field.contents.end < span.end;) {
        TRY(read_field(walk, field.contents.end, span.end, &field));
        if (++walk->fields > MAX_FIELDS)
            return fail(BK_ERROR_FORMAT, "it has more than the limit of %d fields", MAX_FIELDS);
        const ProtobufCFieldDescriptor *known =
            protobuf_c_message_descriptor_get_field(type, (unsigned)(field.tag >> 3));
        const bool is_delimited = (field.tag & 7) == DELIMITED;
        const bool is_left = leaves_values && is_delimited && known && known->offset == offsetof(Pb__Tensor, raw);
        if (!is_left && (!known || known->type != PROTOBUF_C_TYPE_MESSAGE)) {
            TRY(copy_span(walk, (Span){field.start, field.contents.end}));
            continue;
        }
        TRY(copy_span(walk, (Span){field.start, field.contents.start}));
        const size_t header_end = walk->copy.length;
        if (is_left) {
            walk->values.items[walk->values.count - 1] = field.contents;
        } else {
            // No writer gives one message in parts, and merging them would take quadratic time.
            const uint64_t bit = known->label == PROTOBUF_C_LABEL_REPEATED ? 0 : (uint64_t)1 << (known - type->fields);
            if (!is_delimited || seen & bit)
                return foreign(&field);
            seen |= bit;
            TRY(walk_message(walk, known->descriptor, field.contents, depth + 1));
        }
        correct_length(walk, &field, header_end);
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

static bk_error *walk_model(Walk *walk) {
    const int64_t size = walk->stored->size;
    TRY(look_at(walk, 0));
    // An ONNX model has no mark of its own, but other formats do.
    TRY(file_refuse_foreign(walk->window, (size_t)MIN(size, FILE_START_BYTES), "an ONNX model"));
    if (size > INT32_MAX)
        return fail(BK_ERROR_FORMAT,
                    "it has %" PRId64
                    " bytes, but an ONNX model has less than 2 GiB, with any more weights in external data",
                    size);
    return walk_message(walk, &pb__model__descriptor, (Span){0, size}, 1);
}

static Pb__Model *unpack(Scope *scope, Walk *walk) {
    Pool *pool = scope_own(scope, object_new(&pool_kind, sizeof *pool));
    Pb__Model *model = NULL;
    if (pool && scope_check(scope, walk_model(walk))) {
        model = pb__model__unpack(&(ProtobufCAllocator){pool_allocate, pool_keep, pool}, walk->copy.length,
                                  (const uint8_t *)text_chars(&walk->copy));
        scope_check_memory(scope, !pool->exhausted);
    }
    text_free(&walk->copy);
    REQUIRE(scope, model, BK_ERROR_FORMAT, "it is damaged, or not an ONNX model: a field has the wrong type");
    REQUIRE(scope, model->graph, BK_ERROR_FORMAT, "it is truncated, or not an ONNX model: it has no graph");
    return scope->error ? NULL : model;
}

Pb__Model *unpack_model(Scope *scope, const StoredModel *stored) { return unpack(scope, &(Walk){stored}); }

Pb__Model *unpack_outline(Scope *scope, StoredModel *stored) {
    Walk walk = {stored, .leaves_values = true};
    Pb__Model *model = unpack(scope, &walk);
    int64_t *offsets = model ? scope_allocate(scope, (size_t)walk.values.count, sizeof *offsets) : NULL;
    for (int i = 0; offsets && i < walk.values.count; i++) {
        offsets[i] = walk.values.items[i].start;
        model->graph->initializers[i]->raw = (ProtobufCBinaryData){(size_t)(walk.values.items[i].end - offsets[i])};
    }
    free(walk.values.items);
    stored->raw_offsets = offsets;
    return offsets ? model : NULL;
}
