// The heavy kernels, as ops call them. These take tensors with any strides, lay them out as the backend needs,
// allocate the result, and deal with empty tensors. They track no gradients, and trust the op to have checked
// shapes, types and devices.
#pragma once

#include "backends/scatter.h"
#include "core/tensor/tensor.h"

// `kind` is one of the three convolution jobs, with `a` and `b` its inputs. `bias` (O) may be null.
Tensor *launch_conv(Scope *scope, JobKind kind, Tensor *a, Tensor *b, Tensor *bias, const Window *window,
                    const int64_t *result_shape);

// (B, M, K) by (B, K, N). `bias` (N) may be null.
Tensor *launch_matmul(Scope *scope, Tensor *a, Tensor *b, Tensor *bias);

// Integer products, as backends/job.h describes them. The device's backend must have `integer_kernels`.
Tensor *launch_integer_conv(Scope *scope, Tensor *x, int zero_point, Tensor *weight, const Window *window,
                            const int64_t *result_shape);
Tensor *launch_integer_matmul(Scope *scope, Tensor *a, int zero_point, Tensor *b);

// `taps` may be null.
Tensor *launch_max_pool(Scope *scope, Tensor *x, const Window *window, const int64_t *result_shape, Tensor **taps);
Tensor *launch_max_pool_grad(Scope *scope, Tensor *dy, Tensor *taps, const Window *window, const int64_t *x_shape);

// The result has extent `length` on `axis`. Integer types suit only the modes that have one tap.
Tensor *launch_resample(Scope *scope, Tensor *x, int axis, int64_t length, const Resample *resample);

Tensor *launch_gather(Scope *scope, Tensor *x, int axis, Tensor *index);
// Updates `y` in place.
void launch_scatter(Scope *scope, Tensor *y, int axis, Tensor *index, Tensor *source, ScatterMode mode);

// Along the last axis. Gives the values and their indices.
void launch_top_k(Scope *scope, Tensor *x, int64_t k, bool largest, Tensor *results[2]);

// Runs a kernel that no backend made, such as a user's own or a collective. Its Args are the addresses of `reads`,
// then of `writes`, which it may also read. All are row-major in memory: inputs are copied if need be, and outputs
// must be contiguous. Launch.stream is always set on a GPU. A plan keeps a reference to the kernel, never drops or
// reorders such calls among themselves, and records one in a CUDA graph only if it is `recordable`.
void launch_external(Scope *scope, Kernel *kernel, size_t bytes, bool recordable, Tensors reads, Tensors writes);
