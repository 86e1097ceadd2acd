# Recurrent layers and their cells, called as Flux's are. Their tensors have PyTorch's names.

export LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell

for name in (:LSTM, :GRU, :RNN, :LSTMCell, :GRUCell, :RNNCell)
    @eval struct $name <: Layer
        core::LayerCore
        $name(core::LayerCore) = new(core)
    end
end

const Recurrent = Union{LSTM,GRU,RNN}
const RecurrentCell = Union{LSTMCell,GRUCell,RNNCell}

function make_recurrent(::Type{T}, kind::String, arguments::Vector{Any}, options; return_state::Bool = false, fixed...) where {T}
    sizes = arguments[1]
    layer = make(T, kind, arguments, identity, options; input_size = sizes[1], hidden_size = sizes[2], batch_first = true, fixed...)
    return_state && push!(core(layer).options, :return_state => true)
    return layer
end

nonlinearity(σ) = σ === tanh ? "tanh" : σ === relu ? "relu" : refuse(:unsupported, "an RNN's activation is tanh or relu, not ", σ)

"""
    LSTM(in => out; return_state = false, bias = true, num_layers = 1, bidirectional = false, dropout = 0, proj_size = 0)

`layer(x)` or `layer(x, (h, c))` takes (in, length, batch) or (in, length), and gives the output of each step, or with
`return_state` that and the last state. A state is (out, batch) or (out,), with one more dimension if there are several layers
or directions.
"""
LSTM(sizes::Channels; return_state::Bool = false, options...) = make_recurrent(LSTM, "lstm", Any[sizes], options; return_state)

"`GRU(in => out; ...)` is like [`LSTM`](@ref), with the state `h` alone."
GRU(sizes::Channels; return_state::Bool = false, options...) = make_recurrent(GRU, "gru", Any[sizes], options; return_state)

"`RNN(in => out, σ = tanh; ...)` is like [`GRU`](@ref). `σ` is `tanh` or `relu`."
function RNN(sizes::Channels, σ = tanh; return_state::Bool = false, options...)
    return make_recurrent(RNN, "rnn", Any[sizes, σ], options; return_state, nonlinearity = nonlinearity(σ))
end

"`LSTMCell(in => out; bias = true)` takes one step: `cell(x, (h, c))` gives `h, (h, c)`."
LSTMCell(sizes::Channels; options...) = make_recurrent(LSTMCell, "lstm", Any[sizes], options)

"`GRUCell(in => out; bias = true)` takes one step: `cell(x, h)` gives `h, h`."
GRUCell(sizes::Channels; options...) = make_recurrent(GRUCell, "gru", Any[sizes], options)

"`RNNCell(in => out, σ = tanh; bias = true)` is like [`GRUCell`](@ref)."
RNNCell(sizes::Channels, σ = tanh; options...) = make_recurrent(RNNCell, "rnn", Any[sizes, σ], options; nonlinearity = nonlinearity(σ))

layer_option(own::LayerCore, name::Symbol, default) = foldl((found, each) -> each.first === name ? each.second : found, own.options; init = default)

"The library's states have a last dimension for the layers and directions, and one for the batch if `x` has."
function stacked_state(state::Data, x::Tensor, is_stack::Bool)
    tensor = as_tensor(state, device(x))
    is_stack && return tensor
    ndims(tensor) == 1 && ndims(x) == 3 && (tensor = call("expand", tensor; shape = Any[size(x, 3), -1]))
    return call("unsqueeze", tensor; dim = 0)
end

function recur(own::LayerCore, x::Tensor, state)
    count = own.kind == "lstm" ? 2 : 1
    state === nothing || state isa (count == 2 ? Tuple{Data,Data} : Data) ||
        refuse(:type, "the state must be ", count == 2 ? "a tuple (h, c)" : "one array", ", not a ", typeof(state))
    is_stack = layer_option(own, :num_layers, 1) > 1 || layer_option(own, :bidirectional, false)
    given = state === nothing ? () : count == 2 ? state : (state,)
    y, last... = forward(own, Any[x, (stacked_state(each, x, is_stack) for each in given)...], 1 + count)
    y.from_layer = true
    is_stack || (last = [call("squeeze", each; dim = 0) for each in last])
    return y, count == 2 ? (last[1], last[2]) : last[1]
end

function (layer::Recurrent)(x::Data, state = nothing)
    own = core(layer)
    note_input(x)
    result = recur(own, as_tensor(x, own.device), state)
    return layer_option(own, :return_state, false) ? result : result[1]
end

function (cell::RecurrentCell)(x::Data, state = nothing)
    own = core(cell)
    note_input(x)
    _, last = recur(own, call("unsqueeze", as_tensor(x, own.device); dim = -2), state)
    return last isa Tuple ? last[1] : last, last
end
