/* Briki: a neural-network runtime. This is its only public header.
 *
 * Errors     A call that can fail returns an error or null. After an error the out-parameters are untouched.
 * Ownership  Every handle that a call hands out, errors too, is the caller's: give it to bk_release once.
 *            No call takes over a handle that it is given.
 * Threads    A context serves one thread at a time. Other handles may be read from many threads at once, and
 *            released from any. */
#ifndef BRIKI_H
#define BRIKI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define BK_API __attribute__((visibility("default")))
#define BK_CHECKED BK_API __attribute__((warn_unused_result))
#else
#define BK_API
#define BK_CHECKED
#endif

#define BK_VERSION "0.1.0"
#define BK_ABI_VERSION 2 /* grows when calls are added; a library serves every version up to its own */
#define BK_MAX_RANK 8

typedef struct bk_attrs bk_attrs;
typedef struct bk_communicator bk_communicator;
typedef struct bk_context bk_context;
typedef struct bk_device bk_device;
typedef struct bk_dict bk_dict;
typedef struct bk_error bk_error;
typedef struct bk_hook bk_hook;
typedef struct bk_layer bk_layer;
typedef struct bk_loan bk_loan;
typedef struct bk_model bk_model;
typedef struct bk_optimizer bk_optimizer;
typedef struct bk_plan bk_plan;
typedef struct bk_recording bk_recording;
typedef struct bk_replica bk_replica;
typedef struct bk_scaler bk_scaler;
typedef struct bk_tape bk_tape;
typedef struct bk_tensor bk_tensor;
typedef struct bk_text bk_text;
typedef struct bk_value bk_value;

/* Called once, on any thread, when the library has finished with `user`. */
typedef void (*bk_destructor)(void *user);

/* ---- Library, handles, errors ---- */

BK_API const char *bk_version(void);
BK_API int32_t bk_abi_version(void);

/* Both take a handle of any kind, and ignore null. */
BK_API void bk_retain(void *handle);
BK_API void bk_release(void *handle);

enum {
    BK_ERROR_ARGUMENT = 1,    /* a null, a handle of the wrong kind, a bad name or value */
    BK_ERROR_SHAPE = 2,       /* shapes that do not fit the op */
    BK_ERROR_TYPE = 3,        /* element types that do not fit the op */
    BK_ERROR_INDEX = 4,       /* an axis, index or class out of range */
    BK_ERROR_DEVICE = 5,      /* a missing or failing device, or tensors on different ones */
    BK_ERROR_MEMORY = 6,      /* out of memory: release something and call again */
    BK_ERROR_AUTOGRAD = 7,    /* a gradient that cannot be computed */
    BK_ERROR_CAPTURE = 8,     /* something that a plan cannot replay */
    BK_ERROR_UNSUPPORTED = 9, /* valid, but not something Briki does */
    BK_ERROR_IO = 10,         /* the system refused a file or a message */
    BK_ERROR_FORMAT = 11,     /* a damaged or foreign file */
    BK_ERROR_CALLBACK = 12    /* the caller's own function failed */
};

/* For callbacks to return. Never null. */
BK_API bk_error *bk_error_new(int32_t code, const char *message);
/* 0 and "" for anything but an error. The message lives as long as the error. */
BK_API int32_t bk_error_code(const bk_error *error);
BK_API const char *bk_error_message(const bk_error *error);

/* UTF-8, alive as long as the handle; "" for anything but a text. */
BK_API const char *bk_text_chars(const bk_text *text);

/* ---- Devices ---- */

/* "cpu", "cuda", "cuda:N", "reference", "auto", or "meta", whose tensors have shapes but no values. */
BK_CHECKED bk_error *bk_device_open(const char *name, bk_device **device);
/* "" for anything but a device. */
BK_API const char *bk_device_name(const bk_device *device);
/* A JSON list of {"name", "available", "open", "description"}, made without opening a GPU. The description of a
 * missing device says what is missing, where it was looked for, and the cure. */
BK_CHECKED bk_error *bk_devices_describe(bk_text **json);
/* Waits for the device's queue, and reports a fault that a kernel has met since the last wait. */
BK_CHECKED bk_error *bk_device_synchronize(bk_device *device);
/* Reports such a fault if there has been one so far, and otherwise does not wait. */
BK_CHECKED bk_error *bk_device_poll(bk_device *device);
/* The queue's CUstream; null on a CPU. */
BK_CHECKED bk_error *bk_device_stream(bk_device *device, void **stream);
/* Neither blocks the host: the first makes the CUstream `stream` wait for the work that is in the queue now, and the
 * second the reverse. Null is the default stream. On a CPU they do nothing. */
BK_CHECKED bk_error *bk_device_signal_stream(bk_device *device, void *stream);
BK_CHECKED bk_error *bk_device_await_stream(bk_device *device, void *stream);
/* Bytes in use, their peak, and bytes held, counting the cache. Any of the three may be null. */
BK_CHECKED bk_error *bk_device_memory(bk_device *device, int64_t *in_use, int64_t *peak, int64_t *reserved);
BK_CHECKED bk_error *bk_device_reset_peak(bk_device *device);
/* Gives cached memory back to the system. */
BK_CHECKED bk_error *bk_device_trim(bk_device *device);

/* The size of the process's CPU thread pool, which a context uses whole unless it has BK_MODE_THREADS. Contexts compute
 * side by side as long as their threads together fit in it. */
BK_CHECKED bk_error *bk_threads_set(int32_t count);
BK_API int32_t bk_threads_get(void);
/* Runs CPU kernels on the host's OpenMP threads, whose spinning would otherwise take cores from Briki's own. Give
 * GOMP_parallel and omp_get_thread_num, or nulls to go back. A child of fork goes back by itself. */
typedef void (*bk_parallel_region)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
typedef int (*bk_thread_number)(void);
BK_CHECKED bk_error *bk_threads_use_openmp(bk_parallel_region region, bk_thread_number thread_number);

/* ---- Contexts ---- */

enum {
    BK_MODE_GRAD = 0,            /* 1 (default): calls are noted for bk_backward */
    BK_MODE_AUTOCAST_CPU = 1,    /* BK_BF16 or BK_F16, or 0 (default) for none */
    BK_MODE_AUTOCAST_CUDA = 2,   /* likewise */
    BK_MODE_TF32 = 3,            /* 0 (default), 1, or BK_TF32_CONVOLUTIONS to keep matrix products exact */
    BK_MODE_DETERMINISTIC = 4,   /* 0 (default); 1 makes a GPU repeat bit for bit, as the CPU always does */
    BK_MODE_WINOGRAD = 5,        /* 1 (default) */
    BK_MODE_WORKSPACE_LIMIT = 6, /* bytes of scratch memory for one GPU kernel; 1 GiB by default */
    BK_MODE_CAPTURING = 7,       /* read only: 1 between bk_plan_begin and bk_plan_end */
    BK_MODE_FLOPS = 8,           /* a running count of the flops in convolutions and matrix products */
    BK_MODE_DEFERRING = 9,       /* read only: 1 between bk_plan_enter and bk_plan_leave, unless the call is eager */
    BK_MODE_THREADS = 10         /* CPU threads for its calls, counting the caller; 0 (default) for bk_threads_get() */
};

enum { BK_TF32_CONVOLUTIONS = 2 };

/* Starts with the default modes. It shares the random generator of `sibling`, or has its own if that is null. */
BK_CHECKED bk_error *bk_context_new(const bk_context *sibling, bk_context **context);
BK_CHECKED bk_error *bk_context_set(bk_context *context, int32_t mode, int64_t value);
BK_CHECKED bk_error *bk_context_get(const bk_context *context, int32_t mode, int64_t *value);

/* The generator's whole state is a seed and the number of draws since. Seeding is `draws` = 0. */
BK_CHECKED bk_error *bk_random_set(bk_context *context, uint64_t seed, uint64_t draws);
BK_CHECKED bk_error *bk_random_get(const bk_context *context, uint64_t *seed, uint64_t *draws);

/* ---- Tensors ---- */

enum {
    BK_F32 = 1,
    BK_F64 = 2,
    BK_BF16 = 3,
    BK_F16 = 4,
    BK_I64 = 5,
    BK_I32 = 6,
    BK_U8 = 7,
    BK_BOOL = 8,
    BK_I8 = 9,
    BK_I16 = 10,
    BK_U16 = 11,
    BK_C64 = 12, /* a real and then an imaginary part, in f32 */
    BK_C128 = 13 /* likewise in f64 */
};
enum { BK_KIND_FLOAT = 1, BK_KIND_SIGNED = 2, BK_KIND_UNSIGNED = 3, BK_KIND_BOOL = 4, BK_KIND_COMPLEX = 5 };

/* The element types have the codes from 1 to this number. */
BK_API int32_t bk_dtype_count(void);
/* `name` is as in attributes ("f32"), `full_name` as in NumPy and PyTorch ("float32"), `kind` a BK_KIND, and `size` in
 * bytes. Any out-parameter may be null. The strings live as long as the library. */
BK_CHECKED bk_error *bk_dtype_describe(int32_t dtype, const char **name, const char **full_name, int32_t *kind,
                                       int32_t *size);
/* The type that arithmetic on tensors of both types gives. */
BK_CHECKED bk_error *bk_dtype_promote(int32_t first, int32_t second, int32_t *result);

/* Copies row-major host `data`, which may be null only if the tensor is empty or on "meta". */
BK_CHECKED bk_error *bk_tensor_new(bk_context *context, bk_device *device, int32_t dtype, int32_t rank,
                                   const int64_t *shape, const void *data, bk_tensor **tensor);
/* Uses the caller's memory on `device` without a copy. Strides count elements and may be negative or zero;
 * null means row-major. `destructor` may be null, and is not called if this call fails. */
BK_CHECKED bk_error *bk_tensor_wrap(bk_device *device, int32_t dtype, int32_t rank, const int64_t *shape,
                                    const int64_t *strides, void *data, bk_destructor destructor, void *user,
                                    bk_tensor **tensor);
/* A plain number, for any input that broadcasts. It belongs to no device and does not widen a tensor's type. */
BK_CHECKED bk_error *bk_number_float(double value, bk_tensor **number);
BK_CHECKED bk_error *bk_number_int(int64_t value, bk_tensor **number);
BK_CHECKED bk_error *bk_number_bool(int32_t value, bk_tensor **number);
BK_CHECKED bk_error *bk_number_complex(double real, double imaginary, bk_tensor **number);

/* Any out-parameter may be null. `shape` and `strides` need room for BK_MAX_RANK values. */
BK_CHECKED bk_error *bk_tensor_describe(const bk_tensor *tensor, int32_t *dtype, int32_t *rank, int64_t *shape,
                                        int64_t *strides);
/* Devices live as long as the process, so releasing this one is optional. Null for a plain number. */
BK_CHECKED bk_error *bk_tensor_device(const bk_tensor *tensor, bk_device **device);
/* A number that grows whenever an op or a plan writes to the tensor's memory, through any view. */
BK_CHECKED bk_error *bk_tensor_write_count(const bk_tensor *tensor, int64_t *count);
/* Copies the values, row-major, to the host. `bytes` must be their exact size. */
BK_CHECKED bk_error *bk_tensor_read(bk_context *context, bk_tensor *tensor, void *data, int64_t bytes);
/* The address, on its device, of the tensor's first element, laid out as its strides say. It may be read and
 * written until the loan is released, even if the tensor is released first. */
BK_CHECKED bk_error *bk_tensor_borrow(bk_context *context, bk_tensor *tensor, void **data, bk_loan **loan);
/* Tells of a write through an address, so that a gradient which needs the old values is an error. */
BK_CHECKED bk_error *bk_tensor_note_write(bk_tensor *tensor);
/* Makes `tensor` show the memory, shape, type and device of `source`, keeping its identity and its gradient. */
BK_CHECKED bk_error *bk_tensor_set_data(bk_context *context, bk_tensor *tensor, bk_tensor *source);
/* A number that the views of one block of memory share, and that no other block ever gets. */
BK_CHECKED bk_error *bk_tensor_storage_id(const bk_tensor *tensor, uint64_t *id);
/* Copies the whole block that `tensor` views, and gives the same view of the copy, without history. `earlier` is null,
 * or such a copy of another view of that block, whose memory the result then shares. */
BK_CHECKED bk_error *bk_tensor_deep_copy(bk_context *context, bk_tensor *tensor, bk_tensor *earlier, bk_tensor **copy);

/* ---- Ops ---- */

/* Attributes are reusable, and checked against an op only when it is called. `text` may be null, or such as
 * "stride=2 padding=1,1 eps=1e-5 mode=nearest dtype=f64 device=cuda:0". Flags are the integers 0 and 1. */
BK_CHECKED bk_error *bk_attrs_new(const char *text, bk_attrs **attrs);
BK_CHECKED bk_error *bk_attrs_set_ints(bk_attrs *attrs, const char *name, const int64_t *values, int32_t count);
BK_CHECKED bk_error *bk_attrs_set_floats(bk_attrs *attrs, const char *name, const double *values, int32_t count);
BK_CHECKED bk_error *bk_attrs_set_string(bk_attrs *attrs, const char *name, const char *value);

/* A JSON list of every op: {"name", "summary", "inputs", "outputs", "types", "attrs"}. */
BK_CHECKED bk_error *bk_ops_describe(bk_text **json);
/* Runs an op. Optional inputs are null or left off the end; `attrs` may be null. Asking for fewer outputs than
 * the op has skips the later ones. */
BK_CHECKED bk_error *bk_call(bk_context *context, const char *op, bk_tensor *const *inputs, int32_t input_count,
                             const bk_attrs *attrs, bk_tensor **outputs, int32_t output_count);
/* Runs an op and stores its first output in its first input. */
BK_CHECKED bk_error *bk_call_in_place(bk_context *context, const char *op, bk_tensor *const *inputs,
                                      int32_t input_count, const bk_attrs *attrs);

/* ---- Gradients ---- */

enum { BK_RETAIN_GRAPH = 1, BK_CREATE_GRAPH = 2, BK_ALLOW_UNUSED = 4 };

BK_CHECKED bk_error *bk_tensor_set_requires_grad(bk_tensor *tensor, int32_t requires_grad);
/* Any out-parameter may be null. `producer` is the name of the op that made the tensor, or null for a leaf. */
BK_CHECKED bk_error *bk_tensor_history(bk_tensor *tensor, int32_t *requires_grad, const char **producer);
/* `*grad` is null if there is none. */
BK_CHECKED bk_error *bk_tensor_grad(bk_context *context, bk_tensor *tensor, bk_tensor **grad);
/* Null clears the gradient. */
BK_CHECKED bk_error *bk_tensor_set_grad(bk_context *context, bk_tensor *tensor, bk_tensor *grad);
/* Makes bk_backward fill the gradient of a tensor that is not a leaf. */
BK_CHECKED bk_error *bk_tensor_retain_grad(bk_tensor *tensor);

/* Adds the gradient of `roots` to each leaf's own. `seeds`, or any one of them, may be null for a root with one
 * element. */
BK_CHECKED bk_error *bk_backward(bk_context *context, bk_tensor *const *roots, bk_tensor *const *seeds,
                                 int32_t root_count, int32_t flags);
/* Returns the gradients of `roots` with respect to `sources` instead. */
BK_CHECKED bk_error *bk_gradients(bk_context *context, bk_tensor *const *roots, bk_tensor *const *seeds,
                                  int32_t root_count, bk_tensor *const *sources, int32_t source_count, int32_t flags,
                                  bk_tensor **grads);
/* Stores them instead, without history, in `targets`: one for each source, of its shape, overlapping no other tensor.
 * `reached` gets 1 for each, or 0 where no gradient came and the target is untouched. The one flag is BK_RETAIN_GRAPH.
 */
BK_CHECKED bk_error *bk_gradients_into(bk_context *context, bk_tensor *const *roots, bk_tensor *const *seeds,
                                       int32_t root_count, bk_tensor *const *sources, int32_t source_count,
                                       int32_t flags, bk_tensor *const *targets, int32_t *reached);

/* Gets the saved tensors and one gradient for each output (null where none arrived), all borrowed. Stores a
 * new reference, or leaves null, in `input_grads` for each input. */
typedef bk_error *(*bk_gradient_rule)(void *user, bk_context *context, bk_tensor *const *saved,
                                      bk_tensor *const *output_grads, bk_tensor **input_grads);
/* Notes that the caller made `results` from `inputs` (which may hold nulls), and that `rule` differentiates them.
 * `outputs` get the same values with that history. `destructor` may be null, and is not called if this fails. */
BK_CHECKED bk_error *bk_custom_gradient(bk_context *context, bk_tensor *const *inputs, int32_t input_count,
                                        bk_tensor *const *saved, int32_t saved_count, bk_tensor *const *results,
                                        int32_t result_count, bk_gradient_rule rule, bk_destructor destructor,
                                        void *user, bk_tensor **outputs);

/* Gets a gradient, borrowed. May store a new reference to one of the same shape, type and device to take its place. */
typedef bk_error *(*bk_gradient_hook)(void *user, bk_context *context, bk_tensor *grad, bk_tensor **replacement);
/* Each backward pass calls `function` once the tensor's gradient is complete, after the hooks that were added earlier.
 * The hook lasts until it is removed, whether or not `hook` is released. `destructor` may be null, and is not called if
 * this fails. No backward pass through the tensor may be running on another thread, here or in bk_hook_remove. */
BK_CHECKED bk_error *bk_tensor_add_hook(bk_context *context, bk_tensor *tensor, bk_gradient_hook function,
                                        bk_destructor destructor, void *user, bk_hook **hook);
BK_CHECKED bk_error *bk_hook_remove(bk_hook *hook);

/* ---- Dictionaries: named tensors in order, and named strings beside them ---- */

BK_CHECKED bk_error *bk_dict_new(bk_dict **dict);
/* Holds the tensor itself, not a copy. A name that is set again keeps its place. */
BK_CHECKED bk_error *bk_dict_set(bk_dict *dict, const char *name, bk_tensor *tensor);
/* `*tensor` is null if the name is absent. */
BK_CHECKED bk_error *bk_dict_get(const bk_dict *dict, const char *name, bk_tensor **tensor);
/* Here and in the two calls that take an index, any out-parameter may be null. */
BK_CHECKED bk_error *bk_dict_count(const bk_dict *dict, int64_t *tensors, int64_t *strings);
/* The name lives as long as the dictionary. */
BK_CHECKED bk_error *bk_dict_at(const bk_dict *dict, int64_t index, const char **name, bk_tensor **tensor);
BK_CHECKED bk_error *bk_dict_set_string(bk_dict *dict, const char *name, const char *value);
/* `*value` is null if the name is absent, and lives until that name is set again. */
BK_CHECKED bk_error *bk_dict_get_string(const bk_dict *dict, const char *name, const char **value);
BK_CHECKED bk_error *bk_dict_string_at(const bk_dict *dict, int64_t index, const char **name, const char **value);
/* Copies each tensor of `source` into its namesake in `target`. Shapes, and if `strict` the two sets of names,
 * are checked first: the error lists every difference, and nothing has changed. */
BK_CHECKED bk_error *bk_dict_assign(bk_context *context, bk_dict *target, const bk_dict *source, int32_t strict);
/* Sets each tensor and string of `source` in `target`, with `prefix`, such as "model.", before its name. */
BK_CHECKED bk_error *bk_dict_merge(bk_dict *target, const char *prefix, const bk_dict *source);
/* The tensors and strings whose names start with `prefix`, under the rest of their names. */
BK_CHECKED bk_error *bk_dict_select(const bk_dict *dict, const char *prefix, bk_dict **part);

/* ---- Checkpoints: a dictionary as a safetensors file, with its strings as the metadata ---- */

/* The path keeps what it held until the new file is whole and on the disk. */
BK_CHECKED bk_error *bk_dict_save(bk_context *context, const bk_dict *dict, const char *path);
/* Opens a safetensors file, a file of PyTorch's, or the JSON index of shards in either format. No code in it is run.
 * A nested value is named by its path, such as "model.0.weight", and plain values become strings. Types such as int8
 * and float8 are widened exactly. A tensor that Briki cannot hold becomes a string that gives its type and shape.
 * A pickled module gives its state_dict. On "meta" no values are read. */
BK_CHECKED bk_error *bk_dict_load(bk_context *context, bk_device *device, const char *path, bk_dict **dict);
/* The same for a binding that rebuilds the saved containers and objects: the string "briki.structure", if there is
 * one, is JSON that describes them and names their tensors. docs/files.md has the details. */
BK_CHECKED bk_error *bk_dict_load_structured(bk_context *context, bk_device *device, const char *path, bk_dict **dict);

/* ---- Nested values: a checkpoint as a tree, as Python saves it. A value never changes once it is made ---- */

enum {
    BK_VALUE_NONE = 0,
    BK_VALUE_BOOL = 1,
    BK_VALUE_INT = 2,
    BK_VALUE_FLOAT = 3,
    BK_VALUE_STRING = 4,
    BK_VALUE_TENSOR = 5,
    BK_VALUE_LIST = 6,
    BK_VALUE_TUPLE = 7,
    BK_VALUE_DICT = 8
};

/* `kind` is BK_VALUE_INT, BK_VALUE_BOOL or BK_VALUE_NONE. */
BK_CHECKED bk_error *bk_value_from_int(int32_t kind, int64_t number, bk_value **value);
BK_CHECKED bk_error *bk_value_from_float(double number, bk_value **value);
/* UTF-8, which ends at its NUL if `bytes` is -1. */
BK_CHECKED bk_error *bk_value_from_string(const char *chars, int64_t bytes, bk_value **value);
/* Holds the tensor itself, not a copy. */
BK_CHECKED bk_error *bk_value_from_tensor(bk_tensor *tensor, bk_value **value);
/* A list, a tuple or a dictionary, up to 100 deep. For a dictionary, `parts` has each key before its item. */
BK_CHECKED bk_error *bk_value_from_parts(int32_t kind, bk_value *const *parts, int64_t part_count, bk_value **value);
/* A dictionary of its tensors and strings, such as a layer's state. */
BK_CHECKED bk_error *bk_value_from_dict(const bk_dict *dict, bk_value **value);
/* The count is that of a string's bytes, or of a container's items. Either out-parameter may be null. */
BK_CHECKED bk_error *bk_value_describe(const bk_value *value, int32_t *kind, int64_t *count);
/* Each fails for a value of another kind, except that a bool is an integer too, and an integer a float. */
BK_CHECKED bk_error *bk_value_int(const bk_value *value, int64_t *number);
BK_CHECKED bk_error *bk_value_float(const bk_value *value, double *number);
BK_CHECKED bk_error *bk_value_string(const bk_value *value, const char **chars); /* lives as long as the value */
BK_CHECKED bk_error *bk_value_tensor(const bk_value *value, bk_tensor **tensor);
/* An item of a container. `key` may be null, and gets null unless the container is a dictionary. */
BK_CHECKED bk_error *bk_value_at(const bk_value *value, int64_t index, bk_value **key, bk_value **item);
/* An item of a dictionary. `*item` is null if the key is absent. */
BK_CHECKED bk_error *bk_value_get(const bk_value *value, const char *key, bk_value **item);
/* Its tensors and strings by their paths, as bk_dict_assign and bk_optimizer_load_state take them. Numbers, and lists
 * and tuples of numbers, become tensors on the CPU. */
BK_CHECKED bk_error *bk_value_flatten(bk_context *context, const bk_value *value, bk_dict **dict);
/* bk_dict_save and bk_dict_load, with the nesting kept. docs/files.md tells what Python's other kinds come as. */
BK_CHECKED bk_error *bk_value_save(bk_context *context, const bk_value *value, const char *path);
BK_CHECKED bk_error *bk_value_load(bk_context *context, bk_device *device, const char *path, bk_value **value);

/* ---- Layers ---- */

enum { BK_PARAMETERS = 1, BK_BUFFERS = 2, BK_UNIQUE = 4 /* a tied tensor appears once */ };

/* `kind` is a layer with parameters ("conv", "linear", "batch_norm", ...), a container ("sequential",
 * "residual", "concat"), or the name of any op. */
BK_CHECKED bk_error *bk_layer_new(bk_context *context, const char *kind, const bk_attrs *attrs, bk_layer **layer);
/* For a binding whose own modules hold their tensors: those that bk_layer_new would make for a kind with parameters.
 * Nothing is drawn, so tensors whose initial values are random have none until bk_layer_initialize. */
BK_CHECKED bk_error *bk_layer_tensors(bk_context *context, const char *kind, const bk_attrs *attrs,
                                      bk_dict **parameters, bk_dict **buffers);
/* Gives some or all of such a layer's tensors their initial values, in place. Of the layer's attributes it takes only
 * those that the values depend on: `init` for "prelu", and `padding_idx` for "embedding". */
BK_CHECKED bk_error *bk_layer_initialize(bk_context *context, const char *kind, const bk_attrs *attrs,
                                         const bk_dict *tensors);
/* Appends a child to a container. A null name is its position, counted from 0. */
BK_CHECKED bk_error *bk_layer_add(bk_layer *container, const char *name, bk_layer *child);
BK_CHECKED bk_error *bk_layer_forward(bk_context *context, bk_layer *layer, bk_tensor *const *inputs,
                                      int32_t input_count, bk_tensor **outputs, int32_t output_count);
BK_CHECKED bk_error *bk_layer_set_training(bk_layer *layer, int32_t training);
/* What bk_layer_set_training last set. */
BK_CHECKED bk_error *bk_layer_training(const bk_layer *layer, int32_t *training);
/* Until the next bk_layer_set_training, each call trains if its context has BK_MODE_GRAD, and evaluates if not. */
BK_CHECKED bk_error *bk_layer_set_automatic(bk_layer *layer);
/* Makes a layer with parameters use `tensor` itself, not a copy, as its "weight", its "running_mean" or the like. */
BK_CHECKED bk_error *bk_layer_set_tensor(bk_layer *layer, const char *name, bk_tensor *tensor);
/* The layer's own tensors, not copies, under PyTorch's keys. `which` is a sum of the flags above. */
BK_CHECKED bk_error *bk_layer_state(const bk_layer *layer, int32_t which, bk_dict **state);
/* Moves every tensor, and converts the floating ones. A null device or a `dtype` of 0 stays as it is. */
BK_CHECKED bk_error *bk_layer_to(bk_context *context, bk_layer *layer, bk_device *device, int32_t dtype);

/* ---- Models: layers compiled for inference ----
 *
 * A model computes what its layer would in eval mode and without gradients, whatever mode the layer is in. It sees
 * changes to the weights, and plans each size of input when it first meets it. Any number of threads may run it at
 * once. In the calls that run it, a null context stands for the default modes. */

BK_CHECKED bk_error *bk_layer_compile(bk_layer *layer, bk_model **model);
/* bk_device_open, bk_onnx_load and bk_layer_compile in one. */
BK_CHECKED bk_error *bk_model_open(const char *path, const char *device, bk_model **model);
/* Gives new tensors. Asking for fewer outputs than the layer has skips the later ones, here and in the next call. */
BK_CHECKED bk_error *bk_model_run(bk_context *context, bk_model *model, bk_tensor *const *inputs, int32_t input_count,
                                  bk_tensor **outputs, int32_t output_count);
/* Stores them instead in `outputs`, which must have their shapes and types, though any floating type will do for
 * another. With bk_tensor_wrap, the model reads and writes the caller's memory. A steady run allocates nothing, unless
 * values decide the model's sizes or branches. After an error `outputs` may have been written in part. */
BK_CHECKED bk_error *bk_model_run_into(bk_context *context, bk_model *model, bk_tensor *const *inputs,
                                       int32_t input_count, bk_tensor *const *outputs, int32_t output_count);
/* The same for the only input and the first output of an ONNX model, as row-major arrays on the host, of the types that
 * the file declares. Sizes must be exact. The extent of one dynamic axis follows from `input_bytes`. */
BK_CHECKED bk_error *bk_model_predict(bk_context *context, bk_model *model, const void *input, int64_t input_bytes,
                                      void *output, int64_t output_bytes);

/* What the file of an ONNX model declares; other layers declare nothing. Any out-parameter may be null. */
BK_CHECKED bk_error *bk_model_count(const bk_model *model, int32_t *inputs, int32_t *outputs);
/* `shape` and `axis_names` need room for BK_MAX_RANK values. A dynamic axis has the extent -1, and its name if it has
 * one; the other names are null. An open type is 0, and an open rank -1. The strings live as long as the model. */
BK_CHECKED bk_error *bk_model_input(const bk_model *model, int32_t index, const char **name, int32_t *dtype,
                                    int32_t *rank, int64_t *shape, const char **axis_names);
BK_CHECKED bk_error *bk_model_output(const bk_model *model, int32_t index, const char **name, int32_t *dtype,
                                     int32_t *rank, int64_t *shape, const char **axis_names);
/* bk_plan_explain for the sizes that it has run. */
BK_CHECKED bk_error *bk_model_explain(bk_model *model, bk_text **text);

/* ---- ONNX ---- */

/* A model as a layer in eval mode, with inputs and outputs in the graph's order. BK_ERROR_UNSUPPORTED lists all that
 * the model needs and Briki lacks. External data must be in the model's folder. */
BK_CHECKED bk_error *bk_onnx_load(bk_context *context, const char *path, bk_device *device, bk_layer **layer);
/* The same from memory, for a model without external data. */
BK_CHECKED bk_error *bk_onnx_decode(bk_context *context, const void *data, int64_t bytes, bk_device *device,
                                    bk_layer **layer);
/* The JSON is {"opset", "quantized", "inputs", "outputs"}. The last two are lists of {"name", "dtype", "shape"}. A
 * dynamic extent is its name, and what the file leaves open is null. A port may also have "sequence": true and
 * "optional": true. Any out-parameter may be null. */
BK_CHECKED bk_error *bk_onnx_describe(const bk_layer *layer, int32_t *input_count, int32_t *output_count,
                                      bk_text **json);
/* bk_layer_forward for a model that takes or gives more than tensors. `inputs` is a list or a tuple, and `outputs` a
 * tuple. In both, a sequence is a list of tensors, and an empty optional is BK_VALUE_NONE. */
BK_CHECKED bk_error *bk_onnx_run(bk_context *context, bk_layer *layer, const bk_value *inputs, bk_value **outputs);

/* Writes the model at `source` to `target` with 8-bit weights and activations, calibrated on the device of the samples.
 * `samples` holds one batch after another, each as many tensors as the model has inputs. A layer stays in floats if
 * `float_layers` names it or a part of the model around it, or if its relative error passes the option "max_error"
 * (default 0.05). The JSON is {"layers": [{"name", "kind", "error", "quantized"}], "outputs": [{"name", "error"}]},
 * where an error that is not finite is null. `options` and `report` may be null. */
BK_CHECKED bk_error *bk_onnx_quantize(bk_context *context, const char *source, bk_tensor *const *samples,
                                      int32_t sample_count, const char *const *float_layers, int32_t float_layer_count,
                                      const bk_attrs *options, const char *target, bk_text **report);

/* From here the context records op calls for export instead of running them, so reading a value is an error. A string
 * of `inputs`, such as "x:0" = "batch", makes axis 0 of x dynamic and names it. */
BK_CHECKED bk_error *bk_recording_begin(bk_context *context, const bk_dict *inputs);
/* Writes where the program is, such as "model.py:12", in at most `room` bytes. It must not call the library. */
typedef void (*bk_locator)(void *user, char *text, int32_t room);
/* Until the recording ends, calls and guards get their place from `locate`, for errors to name. */
BK_CHECKED bk_error *bk_recording_set_locator(bk_context *context, bk_locator locate, void *user);
/* The recording is over even if this fails. With null `outputs` it is dropped, and `recording` may be null. */
BK_CHECKED bk_error *bk_recording_end(bk_context *context, const bk_dict *outputs, bk_recording **recording);
/* Writes the first recording as a model. Any others are of the same pass at other sizes: they make the axes that differ
 * dynamic, and must have the same plain numbers. `names` may be null: its tensors name the weights, and the string
 * "y:0" names axis 0 of y. An `opset` of 0 is 18, or a loaded model's own if that is later. The path keeps what it held
 * until the new file is whole. */
BK_CHECKED bk_error *bk_onnx_save(bk_context *context, bk_recording *const *recordings, int32_t recording_count,
                                  const bk_dict *names, int32_t opset, const char *path);

/* ---- Symbols ----
 * In a recording, the extent of a dynamic axis is a symbol: a plain number that the file computes afresh for each
 * input. So is all that is computed from it. Anywhere else, these calls work on ordinary plain numbers. */

BK_CHECKED bk_error *bk_tensor_extent(bk_context *context, bk_tensor *tensor, int32_t axis, bk_tensor **number);
/* With a null `b`: abs, ceil, float, float32, floor, neg, round, sqrt, trunc. Otherwise: add, sub, mul, div, pow,
 * minimum, maximum, floor_divide, ceil_divide, trunc_divide, remainder, fmod, and eq, ne, lt, le, gt, ge, which give 0
 * or 1. Types follow Python's rules, so rounding gives an integer. */
BK_CHECKED bk_error *bk_number_apply(bk_context *context, const char *function, const bk_tensor *a, const bk_tensor *b,
                                     bk_tensor **number);
/* Gives the value both ways; either may be null. For a symbol, the file keeps a guard that it has this value. */
BK_CHECKED bk_error *bk_number_read(bk_context *context, const bk_tensor *number, int64_t *integer, double *real);
/* Keeps no guard. Either result may be null. */
BK_CHECKED bk_error *bk_number_describe(bk_context *context, const bk_tensor *number, int32_t *is_symbol,
                                        bk_text **expression);
BK_CHECKED bk_error *bk_attrs_set_numbers(bk_context *context, bk_attrs *attrs, const char *name,
                                          bk_tensor *const *numbers, int32_t count);

/* ---- Optimizers ---- */

/* "sgd", "adam", "adamw" or "rmsprop". `defaults` holds hyperparameters under PyTorch's names. */
BK_CHECKED bk_error *bk_optimizer_new(const char *kind, const bk_attrs *defaults, bk_optimizer **optimizer);
/* The same, with all of the layer's parameters as its first group. A tied one appears once. */
BK_CHECKED bk_error *bk_optimizer_from_layer(bk_context *context, const char *kind, const bk_attrs *defaults,
                                             const bk_layer *layer, bk_optimizer **optimizer);
BK_CHECKED bk_error *bk_optimizer_add_group(bk_context *context, bk_optimizer *optimizer, bk_tensor *const *parameters,
                                            int32_t count, const bk_attrs *overrides);
/* Changes hyperparameters of one group, or of all if `group` is -1. Plans see the change. */
BK_CHECKED bk_error *bk_optimizer_set(bk_context *context, bk_optimizer *optimizer, int32_t group,
                                      const bk_attrs *changes);
/* `index` picks from a hyperparameter with several values, such as "betas". */
BK_CHECKED bk_error *bk_optimizer_get(const bk_optimizer *optimizer, int32_t group, const char *name, int32_t index,
                                      double *value);
BK_CHECKED bk_error *bk_optimizer_zero_grad(bk_context *context, bk_optimizer *optimizer);
BK_CHECKED bk_error *bk_optimizer_step(bk_context *context, bk_optimizer *optimizer);
/* Keys are "state.<parameter>.<name>" and "param_groups.<group>.<name>". */
BK_CHECKED bk_error *bk_optimizer_state(bk_context *context, const bk_optimizer *optimizer, bk_dict **state);
BK_CHECKED bk_error *bk_optimizer_load_state(bk_context *context, bk_optimizer *optimizer, const bk_dict *state);
/* The learning rate for `epoch` under "step", "multi_step", "exponential", "cosine" or "linear", given the rate at
 * epoch 0 and the one in force. */
BK_CHECKED bk_error *bk_schedule_rate(const char *kind, const bk_attrs *attrs, int64_t epoch, double initial,
                                      double current, double *rate);

/* ---- Gradient scalers: for f16, in which small gradients would be lost. Every call can be captured. ---- */

/* `attrs` may hold init_scale, growth_factor, backoff_factor and growth_interval. */
BK_CHECKED bk_error *bk_scaler_new(bk_context *context, const bk_attrs *attrs, bk_scaler **scaler);
BK_CHECKED bk_error *bk_scaler_scale(bk_context *context, bk_scaler *scaler, bk_tensor *loss, bk_tensor **scaled);
/* Divides the optimizer's gradients by the scale. Until the next step or update, calling again changes nothing. */
BK_CHECKED bk_error *bk_scaler_unscale(bk_context *context, bk_scaler *scaler, bk_optimizer *optimizer);
/* Unscales, then steps the optimizer unless one of its gradients is not finite. */
BK_CHECKED bk_error *bk_scaler_step(bk_context *context, bk_scaler *scaler, bk_optimizer *optimizer);
/* Ends an iteration: shrinks the scale if a step was skipped, and grows it after enough that were not. */
BK_CHECKED bk_error *bk_scaler_update(bk_context *context, bk_scaler *scaler);
/* The scaler's own tensors under PyTorch's keys. bk_dict_assign changes them. */
BK_CHECKED bk_error *bk_scaler_state(const bk_scaler *scaler, bk_dict **state);

/* ---- Foreign kernels: ops made of the caller's own C functions ---- */

typedef void (*bk_function)(void); /* stands for a function of any signature */

enum { BK_RECORDABLE = 1 /* it only enqueues work on its stream, so a CUDA graph may hold it */ };

/* Adds an op for the life of the process, such as "leaky(x[..., c], bias[c], slope = 0.1) -> y[..., c]". */
BK_CHECKED bk_error *bk_op_declare(const char *declaration);
/* Gives a declared op a function for "cpu" or "cuda". `prototype` is the function's own, in C, with parameters named
 * after the op's tensors, extents and attributes. One that takes gradients (grad_y, grad_x) is the backward. */
BK_CHECKED bk_error *bk_op_add_kernel(const char *op, const char *backend, const char *prototype, bk_function function,
                                      int32_t flags);

/* ---- Distributed training ----
 *
 * The ops "all_reduce", "broadcast", "all_gather", "barrier" and "sync_batch_norm" span the processes of the job.
 * Every process makes the same such calls in the same order, from one thread at a time. */

/* Joins the job that mpirun started; without a launcher the world has one member. Fails under a launcher whose
 * other processes it cannot reach, such as torchrun. Each call gives the same communicator. `attrs` may hold `timeout`,
 * the seconds to wait for another rank (1800 by default). */
BK_CHECKED bk_error *bk_communicator_open(const bk_attrs *attrs, bk_communicator **communicator);
/* Any out-parameter may be null. The local ones count the processes on this machine. */
BK_CHECKED bk_error *bk_communicator_describe(const bk_communicator *communicator, int32_t *rank, int32_t *size,
                                              int32_t *local_rank, int32_t *local_size);
/* bk_device_open, except that a GPU without an index is this rank's own. */
BK_CHECKED bk_error *bk_communicator_device(const bk_communicator *communicator, const char *name, bk_device **device);

/* Makes a model one of several equal copies. Checks that all ranks have the same model, and gives each the values of
 * rank 0. While the handle lives, bk_backward averages the gradients over the ranks. `buffers` may be null. `attrs`
 * may hold bucket_cap_mb (25), broadcast_buffers (1) and find_unused_parameters (0). */
BK_CHECKED bk_error *bk_replica_new(bk_context *context, bk_communicator *communicator, const bk_dict *parameters,
                                    const bk_dict *buffers, const bk_attrs *attrs, bk_replica **replica);
/* While `sync` is 0, gradients only accumulate in this process. */
BK_CHECKED bk_error *bk_replica_set_sync(bk_replica *replica, int32_t sync);

/* ---- Plans ----
 *
 * A plan stands for one function of tensors. There are two ways to run it.
 *
 * Any function: call bk_plan_enter, run the function as usual, and finish with bk_plan_leave, or with bk_plan_abort
 * if it failed. Its results and effects are those of the eager calls.
 *
 * A function whose host code need run only once: call bk_plan_replay; if it misses, call bk_plan_begin, run the
 * function on the stand-ins, and finish with bk_plan_end, or with bk_plan_cancel if the function failed. */

BK_CHECKED bk_error *bk_plan_new(bk_plan **plan);
/* From here the context defers kernels, and runs them fused when a value is read or the call ends. A tensor that is
 * still held by then is stored, so release the others first. `inputs` are the function's arguments. If their sizes are
 * too rare to plan for, the call stays eager, and the next six functions do nothing. Calls do not nest. */
BK_CHECKED bk_error *bk_plan_enter(bk_context *context, bk_plan *plan, bk_tensor *const *inputs, int32_t input_count);
/* Before the function runs: promises that it has no effect outside the library, and that what it does follows from
 * `key`, the modes, and the sizes, types and gradient flags of the inputs and the `watched` tensors. Then
 * bk_plan_replay can stand in for later calls. */
BK_CHECKED bk_error *bk_plan_vouch(bk_context *context, uint64_t key, bk_tensor *const *watched, int32_t watched_count);
/* Withdraws the promise, before the function does anything that would break it. */
BK_CHECKED bk_error *bk_plan_doubt(bk_context *context);
/* Runs the kernels deferred so far, as before a wait for the device, and withdraws any promise. */
BK_CHECKED bk_error *bk_plan_split(bk_context *context);
/* The first thing that the function has done which a replay would not repeat, as a static text, or null. */
BK_API const char *bk_plan_obstacle(const bk_context *context);
/* Runs what is deferred. A `tag` of 0 or more upholds the promise, and a replay then gives it with `results` made
 * afresh. `*obstacle`, unless that is null, is set to null if the call can be replayed, and else to the reason. The
 * call is over even if this fails; tensors that it made may then have no values. */
BK_CHECKED bk_error *bk_plan_leave(bk_context *context, int64_t tag, bk_tensor *const *results, int32_t result_count,
                                   const char **obstacle);
/* Runs what is deferred without planning it, and ends the call. */
BK_CHECKED bk_error *bk_plan_abort(bk_context *context);
/* Drops the replays for `key`, and with them their hold on tensors. */
BK_CHECKED bk_error *bk_plan_forget(bk_context *context, bk_plan *plan, uint64_t key);
/* A key for a binding that makes up its promises by watching calls. The plan keeps its newest 32 such keys, of which at
 * most 4 have had no promise upheld, and forgets the others. Do not mix them with keys of your own. */
BK_CHECKED bk_error *bk_plan_new_key(bk_context *context, bk_plan *plan, uint64_t *key);
/* 1 if the plan still keeps this key from bk_plan_new_key, and else 0. */
BK_API int32_t bk_plan_has_key(bk_plan *plan, uint64_t key);
/* Paces that watching, which is slow. Ask the first on each call that is not replayed, and tell the second of each
 * watch. After a few watches, ever more calls get 0 between them, until replays have repaid them. */
BK_API int32_t bk_plan_may_watch(bk_plan *plan);
BK_CHECKED bk_error *bk_plan_count_watch(bk_plan *plan);
/* Runs the capture that fits the inputs, the modes and `key`, which stands for the function's other arguments.
 * `*tag` is what bk_plan_end was given for that capture, or -1 if none fits and nothing ran. Outputs beyond
 * that capture's results are set to null. Inside a deferred call it misses. */
BK_CHECKED bk_error *bk_plan_replay(bk_context *context, bk_plan *plan, uint64_t key, bk_tensor *const *inputs,
                                    int32_t input_count, bk_tensor **outputs, int32_t output_capacity, int64_t *tag);
/* bk_plan_replay of a call that was vouched for, under a framework with an autograd of its own. It gives a tape in
 * place of the results and their history, or null for a miss. Backward passes through tapes are replayed too. */
BK_CHECKED bk_error *bk_plan_replay_taped(bk_context *context, bk_plan *plan, uint64_t key, bk_tensor *const *inputs,
                                          int32_t input_count, bk_tape **tape);
/* bk_gradients_into, as often as is wanted. There is a seed or a null for each result, and a target for each input that
 * requires a gradient. */
BK_CHECKED bk_error *bk_tape_gradients(bk_context *context, bk_tape *tape, bk_tensor *const *seeds, int32_t seed_count,
                                       bk_tensor *const *targets, int32_t target_count, int32_t *reached);
/* What bk_plan_replay would have given, for higher derivatives. */
BK_CHECKED bk_error *bk_tape_results(bk_context *context, bk_tape *tape, bk_tensor **outputs, int32_t output_count);
/* From here the context records calls instead of running them, so reading a value is an error. */
BK_CHECKED bk_error *bk_plan_begin(bk_context *context, bk_plan *plan, uint64_t key, bk_tensor *const *inputs,
                                   int32_t input_count, bk_tensor **stand_ins);
/* Optimises what was recorded, keeps it, and runs it. `outputs` get the values of `results`. Release the
 * function's other tensors first: each one that is still held has to be stored by every replay. The capture is
 * over even if this fails. */
BK_CHECKED bk_error *bk_plan_end(bk_context *context, int64_t tag, bk_tensor *const *results, int32_t result_count,
                                 bk_tensor **outputs);
/* Drops what was recorded. None of it has run, and the tensors that it made have no values. */
BK_CHECKED bk_error *bk_plan_cancel(bk_context *context);
/* A table of each capture's kernels, with algorithm, time, share of the machine's peak, and memory. */
BK_CHECKED bk_error *bk_plan_explain(bk_context *context, bk_plan *plan, bk_text **text);
/* Tells all plans that host state which a captured function may have read has changed, such as a train/eval
 * switch. The same token again means that it has changed back; 0 means that it never will. */
BK_API void bk_plans_notify(uint64_t token);
/* A counter, for a language that reports changes to its objects only to a C function. The first adds one, and gives 0.
 */
BK_API int32_t bk_changes_note(void);
BK_API uint64_t bk_changes_count(void);

#ifdef __cplusplus
}
#endif
#endif
