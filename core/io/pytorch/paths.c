// A saved value as tensors and strings that are named by their paths.
#include "core/io/json.h"
#include "core/io/pytorch/modules.h"
#include "core/io/pytorch/output.h"

typedef struct {
    TorchOutput *output;
    PickleHeap *heap;
    Text path, string;
    int depth, open_objects;
} PathWalk;

static void walk_value(PathWalk *walk, Pickled *value);

// False if the value has no text.
static bool add_plain_text(Text *text, const Pickled *value) {
    switch (value->kind) {
    case PICKLED_BOOL:
        text_add(text, value->integer ? "true" : "false");
        return true;
    case PICKLED_INTEGER:
        text_add(text, "%" PRId64, value->integer);
        return true;
    case PICKLED_FLOAT:
        text_add_real(text, value->real, true);
        return true;
    case PICKLED_TEXT:
    case PICKLED_PYTHON2_STRING:
    case PICKLED_NAME:
        text_add_utf8(text, value->text.chars, (size_t)value->text.length);
        return true;
    case PICKLED_OBJECT:
        return add_plain_text(text, &(Pickled){PICKLED_NAME, .text = value->object->class_name});
    default:
        return false;
    }
}

static void put_string(PathWalk *walk, const Pickled *value) {
    Scope *scope = walk->heap->scope;
    walk->string.length = 0;
    if (add_plain_text(&walk->string, value) && scope_check_memory(scope, !walk->string.failed) &&
        heap_spend_bytes(walk->heap, (int64_t)(walk->path.length + walk->string.length + 4 * sizeof(DictEntry))))
        scope_check(scope, dict_set_string(walk->output->dict, walk->depth ? text_chars(&walk->path) : "value",
                                           text_chars(&walk->string)));
}

// A key that has no text, such as a tuple, gives way to its position.
static void walk_under(PathWalk *walk, const Pickled *key, int position, Pickled *value) {
    const size_t length = walk->path.length;
    text_add_bytes(&walk->path, ".", walk->depth > 0);
    if (!key || !add_plain_text(&walk->path, key))
        text_add(&walk->path, "%d", position);
    if (!scope_check_memory(walk->heap->scope, !walk->path.failed) ||
        !heap_spend_bytes(walk->heap, (int64_t)(walk->path.length - length)))
        return;
    walk->depth++;
    walk_value(walk, value);
    walk->depth--;
    walk->path.chars[walk->path.length = length] = '\0';
}

static void walk_items(PathWalk *walk, PickledList list, bool are_pairs) {
    const int step = are_pairs ? 2 : 1;
    for (int i = 0; i < list.count && !walk->heap->scope->error; i += step)
        walk_under(walk, are_pairs ? list.items[i] : NULL, i / step, list.items[i + step - 1]);
}

static void walk_part(PathWalk *walk, const char *name, Pickled *part) {
    walk_under(walk, &(Pickled){PICKLED_TEXT, .text = {name, (int64_t)strlen(name)}}, 0, part);
}

static void walk_object(PathWalk *walk, Pickled *value) {
    const PickledObject *object = value->object;
    PickledList state_dict;
    const bool is_module = module_state_dict(walk->heap, value, &state_dict);
    value->is_open = true;
    walk->open_objects++;
    if (is_module) {
        walk_items(walk, state_dict, true);
    } else if (object->pairs.count || object->items.count) {
        walk_items(walk, object->pairs, true);
        walk_items(walk, object->items, false);
    } else if (!value->number) { // objects often refer to each other, so each shows its parts under one path only
        value->number = 1;
        walk_part(walk, "args", object->arguments);
        if (value->state && is_mapping(value->state))
            walk_items(walk, value->state->items, true);
        else if (value->state)
            walk_part(walk, "state", value->state);
    }
    walk->open_objects--;
    value->is_open = false;
}

static void walk_value(PathWalk *walk, Pickled *value) {
    if (!heap_spend_steps(walk->heap, 1) || !can_enter(walk->heap, value, walk->depth, walk->open_objects))
        return;
    put_string(walk, value);
    if (value->kind == PICKLED_TENSOR) {
        output_tensor(walk->output, walk->depth ? text_chars(&walk->path) : "tensor", value->tensor, false);
    } else if (value->kind == PICKLED_OBJECT) {
        walk_object(walk, value);
    } else if (is_mapping(value) || is_collection(value)) {
        value->is_open = true;
        walk_items(walk, value->items, is_mapping(value));
        value->is_open = false;
    }
}

void output_by_path(TorchOutput *output, Pickled *value) {
    PathWalk walk = {output, output->heap};
    walk_value(&walk, value);
    text_free(&walk.path);
    text_free(&walk.string);
}
