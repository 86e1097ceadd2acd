// Many tensors laid out in a few flat ones, so that few messages carry them.
#pragma once

#include "core/tensor/dict.h"

typedef struct {
    const char *name; // the dictionary's, which `Buckets` keeps alive
    Tensor *tensor;
    Tensor *slot; // a view of its bucket, in the tensor's shape
    int bucket;
} Member;

typedef struct {
    Tensor *flat;
    int first, count; // its members
} Bucket;

typedef struct {
    Dict *source;
    ARRAY(Member) members;
    ARRAY(Bucket) buckets;
} Buckets;

// Takes the tensors that `wanted` picks, last first, which is about the order that backward reaches them in. The
// layout follows from shapes and types alone, so it is the same on all ranks. `buckets` starts zeroed.
void buckets_make(Scope *scope, const Dict *tensors, bool (*wanted)(const Tensor *), double cap_bytes,
                  Buckets *buckets);
void buckets_free(Buckets *buckets);

// One launch each. `values` has an entry for each member of the bucket, and nulls are passed over.
void bucket_fill(Scope *scope, const Buckets *buckets, const Bucket *bucket, Tensor *const *values);
void bucket_empty(Scope *scope, const Buckets *buckets, const Bucket *bucket, Tensor *const *values);
