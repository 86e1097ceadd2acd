# The library's error messages in Julia's terms: sizes in Julia's order, counting from 1, and this package's function names.

const FUNCTION_NAMES = Dict(
    "linear" => "Dense", "matmul" => "*", "add" => "+", "sub" => "-", "mul" => "*", "div" => "/", "pow" => "^", "where" => "ifelse",
    "max_pool" => "maxpool", "avg_pool" => "meanpool", "adaptive_max_pool" => "AdaptiveMaxPool", "adaptive_avg_pool" => "AdaptiveMeanPool",
    "batch_norm" => "batchnorm", "instance_norm" => "instancenorm", "group_norm" => "groupnorm", "layer_norm" => "layernorm",
    "cross_entropy" => "logitcrossentropy", "binary_cross_entropy" => "binarycrossentropy", "mse_loss" => "mse", "l1_loss" => "mae",
    "binary_cross_entropy_with_logits" => "logitbinarycrossentropy", "log_softmax" => "logsoftmax", "leaky_relu" => "leakyrelu",
    "silu" => "swish", "one_hot" => "onehotbatch", "embedding" => "Embedding", "interpolate" => "Upsample", "permute" => "permutedims",
    "pixel_shuffle" => "PixelShuffle", "index_select" => "getindex", "index_copy" => "setindex!", "amax" => "maximum",
    "amin" => "minimum", "squeeze" => "dropdims", "flip" => "reverse", "roll" => "circshift", "tile" => "repeat")

const PHRASES = ["(N, C, spatial...)" => "(spatial..., channels, batch)", "(N, C, ...)" => "(..., channels, batch)",
                 "(..., in) and a weight (out, in)" => "(in, ...) and a weight (in, out)", "the first axis" => "the last dimension",
                 "does not end in" => "does not start with", "eval mode" => "testmode!", r"\ban axis\b" => "a dimension",
                 r"\baxes\b" => "dimensions", r"\baxis\b" => "dimension", r"\bshape(?=s?\b)" => "size"]

const SHAPE = r"(?<!dims |sections |pad )\[(?:-?\d+(?:, -?\d+)*)?\]"

extents_in(shape::AbstractString) = Int[parse(Int, each.match) for each in eachmatch(r"-?\d+", shape)]

function in_julia_terms(code::Symbol, message::String)
    op = match(r"^\w+(?=: )", message)
    op === nothing || (message = get(FUNCTION_NAMES, op.match, op.match) * message[length(op.match)+1:end])
    code in (:shape, :index) || return message
    rank = maximum(shape -> length(extents_in(shape.match)), eachmatch(SHAPE, message); init = 0)
    number(text) = something(tryparse(Int128, text), 0)
    dimension(axis) = axis < 0 ? -axis : axis < rank ? rank - axis : axis
    message = replace(message, r"(?<=\baxis |every axis but )-?\d+" => dimension ∘ number,
                      r"(?<=\bindex )-?\d+(?= is out of range)|(?<=\btensor )\d+(?= has)" => position -> number(position) + 1,
                      SHAPE => shape -> (size = reverse(extents_in(shape)); replace(string((size...,)), r"(?<=[( ])-1\b" => ":")))
    return replace(message, PHRASES...)
end
