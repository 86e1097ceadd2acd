// Tensors, and the ways to make them. Whatever takes a scope returns a tensor that the scope owns.
#pragma once

#include "core/device.h"
#include "core/tensor/storage.h"

typedef struct bk_tensor Tensor;
typedef struct Node Node;
typedef struct GradHook GradHook;

typedef enum {
    TENSOR_MEMORY,
    // The rest have no storage, and only formulas read them.
    TENSOR_NUMBER,     // `value`, on no device
    TENSOR_INDEX,      // each element's value is its own offset
    TENSOR_RANDOM_KEY, // a number that a replay draws afresh
} TensorKind;

struct bk_tensor {
    Object object;
    DType dtype;
    int32_t rank;
    int64_t shape[MAX_RANK], strides[MAX_RANK], offset; // in elements of the storage's logical order
    Device *device;
    Storage *storage;
    TensorKind kind;
    Arg value;
    bool is_complex;  // see core/tensor/complex.h
    double imaginary; // of a complex number, whose real part is `value`
    uint64_t birth;   // see capture_birth()

    atomic_int plan_references; // how many of its references are held by plans

    // Only core/autograd touches the rest. Elsewhere ask needs_grad() and tensor_grad().
    bool requires_grad;
    bool untracked_view; // made while gradients were off
    int32_t output;      // which of `node`'s outputs this is
    Node *node;
    Tensor *grad;
    GradHook *hook;
    struct bk_hook *hooks; // the caller's own, on a leaf
    Tensor *base;          // the tensor whose history an in-place change of this view rewrites
    uint32_t history;      // counts such rewrites; a view holds the count that its node was made at
};

extern const ObjectKind tensor_kind;

// What a gradient rule may know of a tensor that it has not saved.
typedef struct {
    DType dtype;
    int32_t rank;
    int64_t shape[MAX_RANK];
    Device *device;
} Spec;

typedef struct {
    Tensor *const *items;
    int count;
} Tensors;

#define TENSORS(...) ((Tensors){(Tensor *const[]){__VA_ARGS__}, COUNT_OF(((Tensor *const[]){__VA_ARGS__}))})
#define NO_TENSORS ((Tensors){NULL, 0})

typedef enum { ROW_MAJOR, CHANNELS_LAST } Order;

// What functions return once their scope has failed. It has no values, and must not be changed.
Tensor *failed_tensor(void);

Spec spec_of(const Tensor *tensor);
static inline int64_t element_count(const Tensor *tensor) { return shape_product(tensor->shape, tensor->rank); }
bool has_shape(const Tensor *tensor, int rank, const int64_t *shape);
bool is_contiguous(const Tensor *tensor);
bool covers_storage(const Tensor *tensor); // contiguous, and all of it
void row_major_strides(int rank, const int64_t *shape, int64_t *strides);
Order order_of(const Tensor *tensor); // how it lies in memory

// Whether two of its elements share an address. The second fails the scope if so.
bool repeats_elements(const Tensor *tensor);
bool check_no_overlap(Scope *scope, const Tensor *target);

// Fails the scope on a bad rank, a negative extent, or a size that overflows.
bool check_shape(Scope *scope, DType dtype, int rank, const int64_t *shape);

// Counts a negative axis from the end. Rank 0 takes 0 and -1. Fails the scope, and gives 0, if out of range.
int normal_axis(Scope *scope, int64_t axis, int rank);

// Contiguous, with values not yet set. `order` is how it lies in memory, which users never see.
Tensor *tensor_new(Scope *scope, const Spec *spec, Order order);
Tensor *tensor_new_laid_out(Scope *scope, const Spec *spec, Layout layout);
// The same for the shape, device and memory order of `model`.
Tensor *tensor_new_like(Scope *scope, const Tensor *model, DType dtype);

// Pending during a capture. Null if the scope fails.
Buffer *buffer_in_scope(Scope *scope, Device *device, size_t bytes, Layout layout);
// A contiguous handle on all of `buffer`, in a storage of its own.
Tensor *tensor_on_buffer(Scope *scope, const Spec *spec, Buffer *buffer);
// The caller's memory. `strides` may be null.
Tensor *tensor_wrap(Scope *scope, const Spec *spec, const int64_t *strides, void *data, bk_destructor destructor,
                    void *user);

Tensor *number(Scope *scope, double value);
Tensor *integer(Scope *scope, int64_t value);
// 0, 1, 2... in row-major order over `shape`, with no memory behind it. It can be viewed and given to formulas.
Tensor *positions(Scope *scope, Device *device, int rank, const int64_t *shape);
// The position along `axis`, shaped to broadcast against a tensor of rank `rank`.
Tensor *positions_along(Scope *scope, Device *device, int rank, int axis, int64_t extent);
// The first argument of a formula's uniform(key, counter). Each call is one draw from the context's generator.
Tensor *random_key(Scope *scope);

// Another handle on the same storage, with any geometry inside it and no history.
Tensor *tensor_alias(Scope *scope, const Tensor *tensor, int rank, const int64_t *shape, const int64_t *strides,
                     int64_t offset);
Tensor *detach(Scope *scope, const Tensor *tensor);

// Makes `tensor` show what `source` shows, keeping its identity. See tensor_set_data() for the checks.
void tensor_show(Tensor *tensor, const Tensor *source);

// The common type by PyTorch's rules, in which numbers and 0-d tensors count for less. Nulls are passed over.
DType promoted_type(Tensors tensors);
// The one device of the tensors, passing over numbers, nulls, and 0-d tensors on the CPU. Null if there is none.
Device *common_device(Scope *scope, Tensors tensors);
