"""
Neural networks on the CPU and NVIDIA GPUs, through the C library of the same name.

A Julia size is the library's shape reversed, over the same bytes: images are (width, height, channel, batch).
"""
module Briki

import Libdl, LinearAlgebra, Random, Serialization

export BrikiError, Tensor, free!, device, f32, f64, nograd, autocast
export relu, relu6, leakyrelu, elu, celu, selu, gelu, swish, mish, hardswish, hardsigmoid, hardtanh
export sigmoid, logsigmoid, softplus, softsign, tanhshrink, softshrink, softmax, logsoftmax
export conv, conv_transpose, maxpool, meanpool, batchnorm, instancenorm, groupnorm, layernorm
export flatten, onecold, onehotbatch, batched_mul
export logitcrossentropy, logitbinarycrossentropy, binarycrossentropy, mse, mae, huber_loss
export Dense, Conv, CrossCor, ConvTranspose, Embedding, PReLU, Dropout, Upsample, PixelShuffle, OpLayer, SamePad
export MaxPool, MeanPool, AdaptiveMaxPool, AdaptiveMeanPool, GlobalMaxPool, GlobalMeanPool
export BatchNorm, InstanceNorm, GroupNorm, LayerNorm, MultiHeadAttention, Chain, SkipConnection, Parallel
export parameter, parameters, testmode!, trainmode!, vector_params, set_vars!
export gradient, withgradient, backward!, custom_gradient, compile
export SGD, Adam, AdamW, RMSProp, Schedule, GradScaler, zerograd!, step!, adjust!
export BrikiNLPModel, BrikiNLSModel, accuracy, minibatch_next_train!, minibatch_next_test!, minibatch_random_train!
export reset_minibatch_train!, reset_minibatch_test!
VERSION >= v"1.11" && include("public.jl")

include("locate.jl")
include("messages.jl")
include("library.jl")
include("devices.jl")
include("memory.jl")
include("tensor.jl")
include("compile/deferral.jl")
include("context.jl")
include("host.jl")
include("symbols.jl")
include("call.jl")
include("factories.jl")
include("shapes.jl")
include("concatenation.jl")
include("indexing.jl")
include("elementwise_ops.jl")
include("broadcast.jl")
include("arithmetic.jl")
include("reductions.jl")
include("activations.jl")
include("padding.jl")
include("functional.jl")
include("attention.jl")
include("warping.jl")
include("detection.jl")
include("losses.jl")
include("state.jl")
include("layers.jl")
include("complex.jl")
include("fft.jl")
include("einsum.jl")
include("recurrent.jl")
include("containers.jl")
include("multi_head_attention.jl")
include("parts.jl")
include("models.jl")
include("gradients.jl")
include("custom_gradient.jl")
include("optimizers.jl")
include("snapshots.jl")
include("compile/arguments.jl")
include("compile/outline.jl")
include("compile/blame.jl")
include("compile/guard.jl")
include("compile/vocabulary.jl")
include("compile/survey.jl")
include("compile/proof.jl")
include("compile.jl")
include("files.jl")
include("nested.jl")
include("onnx.jl")
include("quantize.jl")
include("foreign.jl")
include("distributed.jl")
include("problem.jl")
include("least_squares.jl")
include("accelerate.jl")
include("flux/hosted.jl")
include("flux/import.jl")
include("flux/export.jl")
include("elementwise.jl") # last, so that it sees which names are taken

function __init__()
    load_library()
    read_element_types()
    FIRST_CONTEXT[] = Handle(@checked bk_context_new(C_NULL, _))
    PRECOMPILING[] = ccall(:jl_generating_output, Cint, ()) == 1
    PRECOMPILING[] && snapshot_before_output()
    return nothing
end

include("precompile.jl")

end
