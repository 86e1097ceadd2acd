// The ops by name.
#include "base/hash.h"
#include "core/ops/op.h"

enum { MAX_OPS = 4096, SLOTS = 2 * MAX_OPS };

// Entries are only ever added, so readers take no lock.
static const Op *_Atomic slots[SLOTS];
static atomic_int op_count;

static size_t first_slot(const char *name) { return hash_bytes(name, strlen(name), 0) % SLOTS; }

const Op *op_find(const char *name) {
    const Op *op;
    for (size_t slot = first_slot(name); (op = slots[slot]) && strcmp(op->name, name) != 0;)
        slot = (slot + 1) % SLOTS;
    return op;
}

const Op *op_next(int *cursor) {
    const Op *op = NULL;
    while (!op && *cursor < SLOTS)
        op = slots[(*cursor)++];
    return op;
}

bk_error *op_register(const Op *op) {
    if (op_count >= MAX_OPS)
        return fail(BK_ERROR_UNSUPPORTED, "cannot register '%s': there are already %d ops", op->name, MAX_OPS);
    for (size_t slot = first_slot(op->name);; slot = (slot + 1) % SLOTS) {
        const Op *held = NULL;
        if (atomic_compare_exchange_strong(&slots[slot], &held, op))
            break;
        if (strcmp(held->name, op->name) == 0)
            return fail(BK_ERROR_ARGUMENT, "there is already an op named '%s'", op->name);
    }
    op_count++;
    return NULL;
}

void ops_register_built_in(const Op *const *ops, int count) {
    for (int i = 0; i < count; i++)
        release(op_register(ops[i]));
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const Op *const *)a)->name, (*(const Op *const *)b)->name);
}

void ops_describe(Text *json) {
    static const char *const type_classes[] = {"any", "float", "integer"};
    ARRAY(const Op *) ops = {0};
    int cursor = 0;
    for (const Op *op; (op = op_next(&cursor));)
        if (!op->internal && !ARRAY_PUSH(&ops, op))
            json->failed = true;
    if (ops.items)
        qsort(ops.items, (size_t)ops.count, sizeof(const Op *), compare_names);
    text_add(json, "[");
    for (int i = 0; i < ops.count; i++) {
        const Op *op = ops.items[i];
        const char *fields[][2] = {{"name", op->name},
                                   {"summary", op->summary ? op->summary : ""},
                                   {"inputs", op->inputs ? op->inputs : ""},
                                   {"outputs", op->outputs ? op->outputs : "y"},
                                   {"types", type_classes[op->types]}};
        text_add(json, i ? ",\n{" : "{");
        for (int field = 0; field < COUNT_OF(fields); field++) {
            text_add(json, "\"%s\": ", fields[field][0]);
            text_add_json(json, fields[field][1]);
            text_add(json, ", ");
        }
        text_add(json, "\"elementwise\": %s, \"attrs\": ", op->elementwise ? "true" : "false");
        schema_describe(op->attrs, json);
        text_add(json, "}");
    }
    text_add(json, "]");
    free(ops.items);
}
