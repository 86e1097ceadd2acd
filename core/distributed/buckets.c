#include "core/distributed/buckets.h"

#include "core/autograd/formulas.h"
#include "core/launch/elementwise.h"

enum { SLOT_ALIGNMENT = 16 }; // elements

static int64_t slot_length(const Tensor *tensor) { return round_up(element_count(tensor), SLOT_ALIGNMENT); }

// Channels-last, as the gradients of convolutions lie.
static Tensor *make_slot(Scope *scope, Tensor *flat, const Tensor *tensor, int64_t offset) {
    int64_t strides[MAX_RANK] = {1, 1}, stride = tensor->rank > 1 ? tensor->shape[1] : 1;
    for (int axis = tensor->rank - 1; axis > 1; axis--) {
        strides[axis] = stride;
        stride *= tensor->shape[axis];
    }
    strides[0] = stride;
    return tensor_alias(scope, flat, tensor->rank, tensor->shape, strides, offset);
}

// Takes each of `waiting` that is like the first, until the bucket is full.
static void add_bucket(Scope *scope, Buckets *buckets, const DictEntry **waiting, int count, double cap_bytes) {
    Spec spec = {waiting[0]->tensor->dtype, 1, .device = waiting[0]->tensor->device};
    Bucket bucket = {.first = buckets->members.count};
    for (int i = 0; i < count && (!bucket.count || (double)spec.shape[0] * dtype_size(spec.dtype) < cap_bytes); i++) {
        Tensor *tensor = waiting[i] ? waiting[i]->tensor : NULL;
        if (!tensor || tensor->dtype != spec.dtype || tensor->device != spec.device)
            continue;
        buckets->members.items[buckets->members.count++] =
            (Member){waiting[i]->name, tensor, NULL, buckets->buckets.count};
        bucket.count++;
        spec.shape[0] += slot_length(tensor);
        waiting[i] = NULL;
    }
    Tensor *flat = tensor_full(scope, &spec, ROW_MAJOR, 0);
    int64_t offset = 0;
    for (int i = 0; i < bucket.count; i++) {
        Member *member = &buckets->members.items[bucket.first + i];
        Tensor *slot = make_slot(scope, flat, member->tensor, offset);
        if (scope->error)
            return;
        member->slot = retain(slot);
        offset += slot_length(member->tensor);
    }
    bucket.flat = retain(flat);
    buckets->buckets.items[buckets->buckets.count++] = bucket;
}

void buckets_make(Scope *scope, const Dict *tensors, bool (*wanted)(const Tensor *), double cap_bytes,
                  Buckets *buckets) {
    const int count = tensors->tensors.count;
    const DictEntry **waiting = scope_allocate(scope, (size_t)count + 1, sizeof(DictEntry *));
    buckets->source = dict_new();
    if (!buckets->source || !ARRAY_RESERVE(&buckets->members, count) || !ARRAY_RESERVE(&buckets->buckets, count))
        scope_check(scope, out_of_memory());
    for (int i = 0; i < count; i++)
        dict_put(scope, buckets->source, tensors->tensors.items[i].tensor, "%s", tensors->tensors.items[i].name);
    for (int i = 0; i < count && !scope->error; i++) {
        const DictEntry *entry = &buckets->source->tensors.items[count - 1 - i];
        waiting[i] = element_count(entry->tensor) && (!wanted || wanted(entry->tensor)) ? entry : NULL;
    }
    for (int i = 0; i < count && !scope->error; i++)
        if (waiting[i])
            add_bucket(scope, buckets, waiting + i, count - i, cap_bytes);
}

void buckets_free(Buckets *buckets) {
    for (int i = 0; i < buckets->members.count; i++)
        release(buckets->members.items[i].slot);
    for (int i = 0; i < buckets->buckets.count; i++)
        release(buckets->buckets.items[i].flat);
    free(buckets->members.items);
    free(buckets->buckets.items);
    release(buckets->source);
}

static void copy_members(Scope *scope, const Member *members, int count, Tensor *const *values, bool inwards) {
    Tensor **slots = scope_allocate(scope, 2 * (size_t)count, sizeof(Tensor *));
    int given = 0;
    for (int i = 0; i < count && !scope->error; i++) {
        const Tensor *slot = members[i].slot, *value = values[i];
        if (!value)
            continue;
        if (value->dtype != slot->dtype || value->device != slot->device || !has_shape(value, slot->rank, slot->shape))
            refuse(scope, BK_ERROR_ARGUMENT,
                   "\"%s\" was %s %s on %s when the model was replicated, but is now %s %s on %s. Move and convert a "
                   "model first",
                   members[i].name, dtype_name(slot->dtype), SHAPE_TEXT(slot), slot->device->name,
                   dtype_name(value->dtype), SHAPE_TEXT(value), value->device->name);
        slots[given] = members[i].slot;
        slots[count + given++] = values[i];
    }
    if (given)
        formula_each(scope, "x: x", given, inwards ? slots + count : slots, inwards ? slots : slots + count);
}

void bucket_fill(Scope *scope, const Buckets *buckets, const Bucket *bucket, Tensor *const *values) {
    copy_members(scope, buckets->members.items + bucket->first, bucket->count, values, true);
}

void bucket_empty(Scope *scope, const Buckets *buckets, const Bucket *bucket, Tensor *const *values) {
    copy_members(scope, buckets->members.items + bucket->first, bucket->count, values, false);
}
