#include "core/io/pytorch/saved_tensor.h"

int read_extents(PickleHeap *heap, const Pickled *tuple, int64_t extents[MAX_SAVED_RANK]) {
    if (tuple->kind == PICKLED_OBJECT) // a torch.Size
        tuple = pickled_item(heap, tuple->object->arguments, 0);
    if (!REQUIRE(heap->scope, is_sequence(tuple) && pickled_count(tuple) <= MAX_SAVED_RANK, BK_ERROR_FORMAT,
                 "a shape is not a tuple of at most %d sizes", MAX_SAVED_RANK))
        return 0;
    for (int axis = 0; axis < pickled_count(tuple); axis++)
        extents[axis] = pickled_size(heap, tuple->items.items[axis]);
    return pickled_count(tuple);
}

static SavedTensor *new_tensor(PickleHeap *heap, SavedTensor fields, const Geometry *geometry) {
    const size_t bytes = (size_t)geometry->rank * sizeof(int64_t);
    SavedTensor *tensor = heap_allocate(heap, (int64_t)(sizeof *tensor + 2 * bytes));
    if (!tensor)
        return NULL;
    int64_t *extents = (int64_t *)(tensor + 1);
    *tensor = fields;
    tensor->rank = geometry->rank;
    tensor->shape = memcpy(extents, geometry->shape, bytes);
    tensor->strides = memcpy(extents + geometry->rank, geometry->strides, bytes);
    return tensor;
}

SavedTensor *saved_storage(PickleHeap *heap, const ElementType *type, int64_t count, const char *location) {
    SavedStorage *storage = heap_allocate(heap, sizeof *storage);
    if (!storage)
        return NULL;
    *storage = (SavedStorage){count * type->size, location, .place = -1};
    return new_tensor(heap, (SavedTensor){storage, type, ROLE_STORAGE, .count = count},
                      &(Geometry){1, 0, {count}, {1}});
}

// The number of elements, or -1 if one is negative or Briki could not count the bytes of such a shape.
static int64_t count_elements(const Geometry *geometry, int size) {
    int64_t room = 2 * MAX(size, (int)sizeof(int64_t)), count = 1;
    for (int axis = 0; axis < geometry->rank; axis++) {
        if (geometry->shape[axis] < 0 || __builtin_mul_overflow(room, MAX(geometry->shape[axis], 1), &room))
            return -1;
        count *= geometry->shape[axis];
    }
    return count;
}

static bool stays_within(const Geometry *geometry, int64_t count) {
    int64_t last = geometry->offset, reach;
    for (int axis = 0; axis < geometry->rank; axis++)
        if (geometry->strides[axis] < 0 ||
            __builtin_mul_overflow(geometry->shape[axis] - 1, geometry->strides[axis], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    return geometry->offset >= 0 && last < count;
}

SavedTensor *saved_view(PickleHeap *heap, const SavedTensor *storage, const ElementType *type,
                        const Geometry *geometry) {
    if (heap->scope->error)
        return NULL;
    const int64_t available = storage->count * storage->type->size / type->size;
    if (!available && !geometry->rank) // before there were 0-d tensors, no axes meant no elements
        return saved_view(heap, storage, type, &(Geometry){1});
    const int64_t count = count_elements(geometry, type->size);
    if (!REQUIRE(heap->scope, count >= 0, BK_ERROR_FORMAT, "the size of the shape %s is negative or overflows 64 bits",
                 SHAPE_TEXT(geometry)) ||
        !REQUIRE(heap->scope, !count || stays_within(geometry, available), BK_ERROR_FORMAT,
                 "a tensor of shape %s reaches outside its storage of %" PRId64 " elements", SHAPE_TEXT(geometry),
                 available))
        return NULL;
    const int64_t start = storage->start + (count ? geometry->offset * type->size : 0);
    return new_tensor(heap, (SavedTensor){storage->storage, type, ROLE_TENSOR, .start = start, .count = count},
                      geometry);
}

// The first of the axes that together are one run of memory, and the length of that run.
static int find_run(const SavedTensor *tensor, int64_t *length) {
    int axis = tensor->rank;
    for (*length = 1; axis > 0 && (tensor->shape[axis - 1] == 1 || tensor->strides[axis - 1] == *length); axis--)
        *length *= tensor->shape[axis - 1];
    return axis;
}

bool lies_densely(const SavedTensor *tensor) {
    int64_t length;
    return find_run(tensor, &length) == 0 && tensor->start % tensor->type->size == 0 && !tensor->storage->is_big_endian;
}

static void reverse_words(char *bytes, int64_t count, int word) {
    for (char *at = bytes; at < bytes + count; at += word)
        for (int i = 0; i < word / 2; i++) {
            const char first = at[i];
            at[i] = at[word - 1 - i];
            at[word - 1 - i] = first;
        }
}

// Inlined with a constant `bytes`, each copy is one move.
static inline void copy_strided(char *to, const char *from, int64_t count, int64_t step, size_t bytes) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + (size_t)i * bytes, from + i * step, bytes);
}

// Copies the runs along `axis` and the later axes before `run_axis`. Gives the end of what it wrote.
static char *gather_runs(const SavedTensor *tensor, int axis, int run_axis, size_t bytes, const char *from, char *to) {
    const int64_t count = axis < run_axis ? tensor->shape[axis] : 1;
    const int64_t step = count > 1 ? tensor->strides[axis] * tensor->type->size : 0;
    if (axis + 1 < run_axis) {
        for (int64_t i = 0; i < count; i++)
            to = gather_runs(tensor, axis + 1, run_axis, bytes, from + i * step, to);
        return to;
    }
    if (bytes == sizeof(float))
        copy_strided(to, from, count, step, sizeof(float));
    else if (bytes == sizeof(uint16_t))
        copy_strided(to, from, count, step, sizeof(uint16_t));
    else
        copy_strided(to, from, count, step, bytes);
    return to + (size_t)count * bytes;
}

void gather_values(const SavedTensor *tensor, const char *storage, char *values) {
    const int64_t size = tensor->type->size;
    int64_t run;
    const int run_axis = find_run(tensor, &run);
    if (tensor->count)
        gather_runs(tensor, 0, run_axis, (size_t)(run * size), storage + tensor->start, values);
    if (tensor->storage->is_big_endian)
        reverse_words(values, tensor->count * size, tensor->type->word ? tensor->type->word : (int)size);
}

void text_add_shape(Text *text, const SavedTensor *tensor) {
    text_add(text, "[");
    for (int axis = 0; axis < tensor->rank; axis++)
        text_add(text, "%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    text_add(text, "]");
}
