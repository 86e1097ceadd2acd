#include "core/io/pytorch/arrays.h"

enum { MAX_STRING_CHARACTERS = 1 << 26, UNICODE_BYTES = 4 };

// Null unless the code, such as "f4" or "U12", is one of numbers or of strings.
static const ElementType *type_of(PickleHeap *heap, const char *code) {
    if (*code != 'U' && *code != 'S')
        return element_type_named(NUMPY_DTYPE, code);
    char *end;
    const long characters = strtol(code + 1, &end, 10);
    const bool is_valid = code[1] >= '1' && code[1] <= '9' && !*end && characters <= MAX_STRING_CHARACTERS;
    ElementType *type = is_valid ? heap_allocate(heap, sizeof *type) : NULL;
    if (type) {
        const int word = *code == 'U' ? UNICODE_BYTES : 1;
        *type = (ElementType){{[PYTORCH_DTYPE] = code, [NUMPY_DTYPE] = code}, (int)characters * word, .word = word};
    }
    return type;
}

void rebuild_array(PickleHeap *heap, Pickled *value, const SavedArray *array) {
    const Pickled *dtype = array->dtype, *data = array->data;
    if (dtype->kind != PICKLED_OBJECT || strcmp(dtype->object->class_name.chars, "numpy.dtype") != 0 || !dtype->state)
        return;
    const char *code = pickled_chars(pickled_item(heap, dtype->object->arguments, 0));
    if (*code == 'O' && data->kind == PICKLED_LIST && heap_spend_steps(heap, data->items.count)) {
        Pickled objects = {PICKLED_OBJECT_ARRAY, .state = array->shape};
        pickled_append(heap, &objects.items, data->items.items, data->items.count);
        *value = objects;
        return;
    }
    const ElementType *type = strnlen(code, 16) < 16 ? type_of(heap, code) : NULL;
    if (!type || (data->kind != PICKLED_BYTES && data->kind != PICKLED_PYTHON2_STRING))
        return;

    Geometry geometry = {0};
    geometry.rank = read_extents(heap, array->shape, geometry.shape);
    int64_t stride = 1;
    for (int i = 0; i < geometry.rank; i++) {
        const int axis = array->is_column_major ? i : geometry.rank - 1 - i;
        geometry.strides[axis] = stride;
        if (__builtin_mul_overflow(stride, geometry.shape[axis], &stride))
            stride = INT64_MAX; // which saved_view refuses
    }
    const SavedTensor *bytes = saved_storage(heap, element_type_of(BK_U8), data->text.length, "cpu");
    SavedTensor *tensor = saved_view(heap, bytes, type, &geometry);
    if (!tensor)
        return;
    tensor->role = array->role;
    tensor->storage->memory = data->text.chars;
    tensor->storage->is_big_endian = *pickled_chars(pickled_item(heap, dtype->state, 1)) == '>';
    *value = (Pickled){PICKLED_TENSOR, .tensor = tensor};
}
