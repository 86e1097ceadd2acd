// Layers: named parameters and buffers, children, and a train/eval mode, as a convenience over ops.
#pragma once

#include "core/ops/attrs.h"
#include "core/plan/version.h"
#include "core/tensor/dict.h"

typedef struct bk_layer Layer;

// How a layer computes. Other modules make layers of their own with one of these and layer_make().
typedef struct {
    // Fills all `output_count` outputs, or fails the scope. Several threads may be in here at once.
    void (*forward)(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count);
    void (*destroy)(void *data); // may be null
    bool is_container;
    // Tells it that `tensor` takes the place of the `name` in its dictionaries. Null if it cannot change its tensors.
    void (*rebind)(Layer *layer, const char *name, Tensor *tensor);
} LayerType;

typedef struct {
    char *name;
    Layer *layer;
} Child;

struct bk_layer {
    Object object;
    const LayerType *type;
    void *data;
    Dict *parameters, *buffers; // its own, without its children's
    ARRAY(Child) children;
    atomic_bool training;
    Version *version;      // of its mode and its children
    atomic_bool automatic; // it trains only in a context that tracks gradients
};

extern const ObjectKind layer_kind;

// An empty layer in training mode, which the scope owns. It takes over `data`, even when it fails and gives null.
Layer *layer_make(Scope *scope, const LayerType *type, void *data);
// A built-in layer: see bk_layer_new.
Layer *layer_new(Scope *scope, const char *kind, Attrs attrs);
// The same for a kind with parameters, but random initial values are not drawn. See bk_layer_tensors.
Layer *layer_new_undrawn(Scope *scope, const char *kind, Attrs attrs);
// See bk_layer_initialize.
void layer_initialize(Scope *scope, const char *kind, Attrs attrs, const Dict *tensors);

bk_error *layer_add(Layer *container, const char *name, Layer *child);
void layer_forward(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count);
void layer_set_training(Layer *layer, bool training);
void layer_set_automatic(Layer *layer);
// The mode of a call in this scope.
bool layer_trains(const Scope *scope, const Layer *layer);
bk_error *layer_set_tensor(Layer *layer, const char *name, Tensor *tensor);
// `which` is a sum of BK_PARAMETERS, BK_BUFFERS and BK_UNIQUE. The scope owns the result.
Dict *layer_state(Scope *scope, const Layer *layer, int which);
void layer_to(Scope *scope, Layer *layer, Device *device, DType dtype);
