#include "core/io/pytorch/unpickle.h"

#include <errno.h>

#include "base/table.h"
#include "core/io/pytorch/rebuild.h"

enum { MAX_LINE = 1000 };

// The names are those of Python's pickletools.
typedef enum {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    POP = '0',
    POP_MARK = '1',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    INT = 'I',
    BININT = 'J',
    BININT1 = 'K',
    LONG = 'L',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINSTRING = 'T',
    SHORT_BINSTRING = 'U',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    OBJ = 'o',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    LONG4 = 0x8b,
    SHORT_BINUNICODE = 0x8c,
    BINUNICODE8 = 0x8d,
    BINBYTES8 = 0x8e,
    EMPTY_SET = 0x8f,
    ADDITEMS = 0x90,
    FROZENSET = 0x91,
    NEWOBJ_EX = 0x92,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
    BYTEARRAY8 = 0x96,
} PickleOpcode;

// The instructions that are a length and that many bytes.
static const struct {
    PickledKind kind;
    int length_bytes;
} counted[256] = {
    [SHORT_BINUNICODE] = {PICKLED_TEXT, 1},    [BINUNICODE] = {PICKLED_TEXT, 4},
    [BINUNICODE8] = {PICKLED_TEXT, 8},         [SHORT_BINSTRING] = {PICKLED_PYTHON2_STRING, 1},
    [BINSTRING] = {PICKLED_PYTHON2_STRING, 4}, [SHORT_BINBYTES] = {PICKLED_BYTES, 1},
    [BINBYTES] = {PICKLED_BYTES, 4},           [BINBYTES8] = {PICKLED_BYTES, 8},
    [BYTEARRAY8] = {PICKLED_BYTES, 8},         [LONG1] = {PICKLED_BIG_INTEGER, 1},
    [LONG4] = {PICKLED_BIG_INTEGER, 4},
};

typedef struct {
    PickleHeap *heap;
    Stream *stream;
    PersistentLoader *load_persistent;
    void *user;
    ARRAY(Pickled *) stack, memo;
    ARRAY(int) marks;  // heights of the stack
    Table memo_places; // by a memo's number, which may be any
} Unpickler;

static bool expect(Unpickler *u, bool condition, const char *fault) {
    return REQUIRE(u->heap->scope, condition, BK_ERROR_FORMAT, "its pickle is damaged: %s", fault);
}

// The result is valid until the next push.
static PickledList pop_many(Unpickler *u, int count) {
    const int floor = u->marks.count ? u->marks.items[u->marks.count - 1] : 0;
    if (!expect(u, count <= u->stack.count - floor, "an instruction lacks its operands") || !count)
        return (PickledList){0};
    u->stack.count -= count;
    return (PickledList){u->stack.items + u->stack.count, count};
}

static PickledList pop_to_mark(Unpickler *u) {
    if (!expect(u, u->marks.count, "a mark is missing"))
        return (PickledList){0};
    return pop_many(u, u->stack.count - u->marks.items[--u->marks.count]);
}

static Pickled *pop(Unpickler *u) {
    const PickledList one = pop_many(u, 1);
    return one.count ? one.items[0] : &u->heap->none;
}

static Pickled *top(Unpickler *u) {
    Pickled *value = pop(u);
    u->stack.count += !u->heap->scope->error;
    return value;
}

static Pickled *new_integer(Unpickler *u, PickledKind kind, int64_t integer) {
    Pickled *value = pickled_new(u->heap, kind);
    value->integer = integer;
    return value;
}

static Pickled *new_collection(Unpickler *u, PickledKind kind, PickledList items) {
    Pickled *value = pickled_new(u->heap, kind);
    pickled_append(u->heap, &value->items, items.items, items.count);
    return value;
}

static Pickled *read_counted(Unpickler *u, PickledKind kind, int length_bytes) {
    const int64_t length = (int64_t)stream_number(u->stream, length_bytes);
    if (!stream_has(u->stream, length))
        return &u->heap->none;
    if (kind == PICKLED_BIG_INTEGER && length <= (int64_t)sizeof(int64_t)) {
        const uint64_t sign = length ? (uint64_t)1 << (8 * length - 1) : 0;
        return new_integer(u, PICKLED_INTEGER, (int64_t)((stream_number(u->stream, (int)length) ^ sign) - sign));
    }
    char *chars;
    Pickled *value = pickled_new_text(u->heap, kind, length, &chars);
    stream_read(u->stream, chars, length);
    return value;
}

static PickledText read_line(Unpickler *u, char line[MAX_LINE]) {
    int length = 0;
    while (stream_read(u->stream, &line[length], 1) && line[length] != '\n' &&
           expect(u, length < MAX_LINE - 1, "a line is too long"))
        length++;
    line[length] = '\0';
    return (PickledText){line, length};
}

static Pickled *read_float(Unpickler *u) {
    const uint64_t bits = __builtin_bswap64(stream_number(u->stream, sizeof bits));
    Pickled *value = pickled_new(u->heap, PICKLED_FLOAT);
    memcpy(&value->real, &bits, sizeof bits);
    return value;
}

static Pickled *new_name(Unpickler *u, PickledText module, PickledText name) {
    static const char *const renamed[][2] = {
        {"__builtin__", "builtins"},
        {"numpy.core.multiarray", "numpy._core.multiarray"},
        {"numpy.core.numeric", "numpy._core.numeric"},
        {"pathlib._local", "pathlib"},
    };
    for (int i = 0; i < COUNT_OF(renamed); i++)
        if (strcmp(module.chars, renamed[i][0]) == 0)
            module = (PickledText){renamed[i][1], (int64_t)strlen(renamed[i][1])};
    return pickled_join(u->heap, PICKLED_NAME, module, name);
}

static Pickled *read_name(Unpickler *u) {
    char lines[2][MAX_LINE];
    const PickledText module = read_line(u, lines[0]);
    return new_name(u, module, read_line(u, lines[1]));
}

static Pickled *pop_name(Unpickler *u) {
    const Pickled *name = pop(u), *module = pop(u);
    if (!expect(u, is_string(module) && is_string(name), "a name is not a string"))
        return &u->heap->none;
    return new_name(u, module->text, name->text);
}

static Pickled *new_object(Unpickler *u, const Pickled *callee, Pickled *arguments) {
    const bool is_callable = callee->kind == PICKLED_NAME || callee->kind == PICKLED_OBJECT;
    expect(u, is_callable && arguments->kind == PICKLED_TUPLE, "it calls a plain value, or gives no arguments");
    Pickled *value = pickled_new(u->heap, PICKLED_OBJECT);
    PickledObject *object = heap_allocate(u->heap, sizeof *object);
    if (!object)
        return &u->heap->none;
    *object = (PickledObject){callee->kind == PICKLED_NAME ? callee->text : callee->object->class_name, arguments};
    value->object = object;
    rebuild_from_call(u->heap, value);
    return value;
}

// Protocol 1 writes bools and long integers in digits, and Python 2 does so for those of 64 bits.
static Pickled *read_decimal(Unpickler *u) {
    char line[MAX_LINE], *end, *digits;
    read_line(u, line);
    errno = 0;
    const int64_t integer = strtoll(line, &end, 10);
    const bool fits = !errno, is_bool = strcmp(line, "00") == 0 || strcmp(line, "01") == 0;
    if (!expect(u, end != line && (!*end || *end == 'L'), "an integer is malformed") || fits)
        return new_integer(u, is_bool ? PICKLED_BOOL : PICKLED_INTEGER, integer);
    Pickled *text = pickled_new_text(u->heap, PICKLED_TEXT, end - line, &digits);
    if (digits)
        memcpy(digits, line, (size_t)(end - line));
    return new_object(u, new_name(u, (PickledText){"builtins", 8}, (PickledText){"int", 3}),
                      new_collection(u, PICKLED_TUPLE, (PickledList){&text, 1}));
}

static Pickled *pop_call(Unpickler *u, bool has_keywords) {
    Pickled *keywords = has_keywords ? pop(u) : NULL, *arguments = pop(u);
    if (keywords && arguments->kind == PICKLED_TUPLE && heap_spend_steps(u->heap, arguments->items.count)) {
        arguments = new_collection(u, PICKLED_TUPLE, arguments->items);
        pickled_append(u->heap, &arguments->items, &keywords, 1);
    }
    return new_object(u, pop(u), arguments);
}

// An instance of one of Python 2's classic classes.
static Pickled *pop_instance(Unpickler *u) {
    const PickledList all = pop_to_mark(u);
    if (!expect(u, all.count, "an instance has no class"))
        return &u->heap->none;
    return new_object(u, all.items[0], new_collection(u, PICKLED_TUPLE, (PickledList){all.items + 1, all.count - 1}));
}

static void add_items(Unpickler *u, PickledList items, PickledKind kind) {
    Pickled *target = top(u);
    const bool are_pairs = kind == PICKLED_DICT;
    if (!expect(u, !are_pairs || items.count % 2 == 0, "a key has no value"))
        return;
    if (target->kind == PICKLED_OBJECT)
        pickled_append(u->heap, are_pairs ? &target->object->pairs : &target->object->items, items.items, items.count);
    else if (expect(u, are_pairs ? is_mapping(target) : target->kind == kind, "items go into the wrong kind of value"))
        pickled_append(u->heap, &target->items, items.items, items.count);
}

static void set_state(Unpickler *u) {
    Pickled *state = pop(u), *target = top(u);
    if (expect(u, target->kind != PICKLED_NAME && target->kind != PICKLED_NONE, "it sets the state of a class or None"))
        rebuild_from_state(u->heap, target, state);
}

static const void *memo_key(uint64_t number) { return (const void *)(uintptr_t)(number + 1); }

static void remember(Unpickler *u, uint64_t number) {
    Pickled *value = top(u);
    scope_check_memory(u->heap->scope,
                       ARRAY_PUSH(&u->memo, value) && table_put(&u->memo_places, memo_key(number), u->memo.count - 1));
}

static Pickled *recall(Unpickler *u, uint64_t number) {
    const int place = table_find(&u->memo_places, memo_key(number));
    return expect(u, place >= 0, "it refers to a value that it never stored") ? u->memo.items[place] : &u->heap->none;
}

// Follows an instruction that leaves a new value on the stack.
static Pickled *make(Unpickler *u, PickleOpcode opcode) {
    if (counted[opcode].length_bytes)
        return read_counted(u, counted[opcode].kind, counted[opcode].length_bytes);
    switch (opcode) {
    case NONE:
        return pickled_new(u->heap, PICKLED_NONE);
    case NEWTRUE:
    case NEWFALSE:
        return new_integer(u, PICKLED_BOOL, opcode == NEWTRUE);
    case BININT1:
        return new_integer(u, PICKLED_INTEGER, (int64_t)stream_number(u->stream, 1));
    case BININT2:
        return new_integer(u, PICKLED_INTEGER, (int64_t)stream_number(u->stream, 2));
    case BININT:
        return new_integer(u, PICKLED_INTEGER, (int32_t)stream_number(u->stream, 4));
    case INT:
    case LONG:
        return read_decimal(u);
    case BINFLOAT:
        return read_float(u);
    case EMPTY_TUPLE:
        return pickled_new(u->heap, PICKLED_TUPLE);
    case EMPTY_LIST:
        return pickled_new(u->heap, PICKLED_LIST);
    case EMPTY_SET:
        return pickled_new(u->heap, PICKLED_SET);
    case EMPTY_DICT:
        return pickled_new(u->heap, PICKLED_DICT);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return new_collection(u, PICKLED_TUPLE, pop_many(u, (int)opcode - TUPLE1 + 1));
    case TUPLE:
        return new_collection(u, PICKLED_TUPLE, pop_to_mark(u));
    case FROZENSET:
        return new_collection(u, PICKLED_FROZENSET, pop_to_mark(u));
    case BINGET:
        return recall(u, stream_number(u->stream, 1));
    case LONG_BINGET:
        return recall(u, stream_number(u->stream, 4));
    case GLOBAL:
        return read_name(u);
    case STACK_GLOBAL:
        return pop_name(u);
    case REDUCE:
    case NEWOBJ:
    case NEWOBJ_EX:
        return pop_call(u, opcode == NEWOBJ_EX);
    case OBJ:
        return pop_instance(u);
    case BINPERSID:
        return u->load_persistent(u->user, pop(u));
    default:
        refuse(u->heap->scope, BK_ERROR_FORMAT,
               "it has the pickle instruction 0x%02x, which PyTorch's files do not use", opcode);
        return &u->heap->none;
    }
}

static void follow(Unpickler *u, PickleOpcode opcode) {
    switch (opcode) {
    case PROTO:
        stream_skip(u->stream, 1);
        break;
    case FRAME:
        stream_skip(u->stream, 8);
        break;
    case MARK:
        scope_check_memory(u->heap->scope, ARRAY_PUSH(&u->marks, u->stack.count));
        break;
    case POP:
        pop(u);
        break;
    case POP_MARK:
        pop_to_mark(u);
        break;
    case BINPUT:
        remember(u, stream_number(u->stream, 1));
        break;
    case LONG_BINPUT:
        remember(u, stream_number(u->stream, 4));
        break;
    case MEMOIZE:
        remember(u, (uint64_t)u->memo.count);
        break;
    case APPEND:
        add_items(u, pop_many(u, 1), PICKLED_LIST);
        break;
    case APPENDS:
        add_items(u, pop_to_mark(u), PICKLED_LIST);
        break;
    case SETITEM:
        add_items(u, pop_many(u, 2), PICKLED_DICT);
        break;
    case SETITEMS:
        add_items(u, pop_to_mark(u), PICKLED_DICT);
        break;
    case ADDITEMS:
        add_items(u, pop_to_mark(u), PICKLED_SET);
        break;
    case BUILD:
        set_state(u);
        break;
    default: {
        Pickled *made = make(u, opcode);
        scope_check_memory(u->heap->scope, ARRAY_PUSH(&u->stack, made));
    }
    }
}

Pickled *unpickle(PickleHeap *heap, Stream *stream, PersistentLoader *load_persistent, void *user) {
    Unpickler u = {heap, stream, load_persistent, user};
    for (PickleOpcode opcode; (opcode = stream_number(stream, 1)) != STOP && heap_spend_steps(heap, 1);)
        follow(&u, opcode);
    Pickled *value = pop(&u);
    free(u.stack.items);
    free(u.memo.items);
    free(u.marks.items);
    table_free(&u.memo_places);
    return value;
}
