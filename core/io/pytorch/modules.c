#include "core/io/pytorch/modules.h"

// Null unless it is a module.
static Pickled *attributes_of(PickleHeap *heap, const Pickled *value) {
    if (value->kind != PICKLED_OBJECT)
        return NULL;
    // The modules of torch.fx give theirs as an argument.
    Pickled *attributes = value->state ? value->state : pickled_item(heap, value->object->arguments, 0);
    static const char *const registries[] = {"_parameters", "_buffers", "_modules"};
    for (int i = 0; i < COUNT_OF(registries); i++)
        if (!is_mapping(pickled_field(heap, attributes, registries[i])))
            return NULL;
    return attributes;
}

static Pickled *name_under(PickleHeap *heap, const Pickled *prefix, const Pickled *name) {
    if (prefix)
        return pickled_join(heap, PICKLED_TEXT, prefix->text, name->text);
    Pickled *text = pickled_new(heap, PICKLED_TEXT);
    text->text = name->text;
    return text;
}

static void add_tensors(PickleHeap *heap, const Pickled *registry, const Pickled *left_out, const Pickled *prefix,
                        PickledList *pairs) {
    for (int i = 0; heap_spend_steps(heap, 1) && i < registry->items.count; i += 2) {
        Pickled *name = registry->items.items[i], *tensor = registry->items.items[i + 1];
        if (is_string(name) && tensor->kind != PICKLED_NONE && !pickled_contains(heap, left_out, name->text.chars))
            pickled_append(heap, pairs, (Pickled *[]){name_under(heap, prefix, name), tensor}, 2);
    }
}

static bool add_module(PickleHeap *heap, Pickled *module, const Pickled *prefix, int depth, PickledList *pairs) {
    const Pickled *attributes = attributes_of(heap, module);
    if (!attributes || !REQUIRE(heap->scope, depth <= MAX_VALUE_NESTING, BK_ERROR_FORMAT,
                                "its modules nest deeper than the limit of %d", MAX_VALUE_NESTING))
        return false;
    add_tensors(heap, pickled_field(heap, attributes, "_parameters"), &heap->none, prefix, pairs);
    add_tensors(heap, pickled_field(heap, attributes, "_buffers"),
                pickled_field(heap, attributes, "_non_persistent_buffers_set"), prefix, pairs);
    const Pickled *children = pickled_field(heap, attributes, "_modules");
    module->is_open = true;
    for (int i = 0; heap_spend_steps(heap, 1) && i < children->items.count; i += 2) {
        Pickled *name = children->items.items[i], *child = children->items.items[i + 1];
        if (is_string(name) && !child->is_open)
            add_module(heap, child, name_under(heap, prefix, name), depth + 1, pairs);
    }
    module->is_open = false;
    return true;
}

bool module_state_dict(PickleHeap *heap, Pickled *value, PickledList *pairs) {
    *pairs = (PickledList){0};
    return add_module(heap, value, NULL, 0, pairs);
}
