# Activation functions, under NNlib's names.

"An activation function. It takes a number, or a whole tensor or array with or without a dot."
struct Activation{name} <: Function
    op::String
    option::Union{Symbol,Nothing} # what a second argument sets
end

Base.nameof(::Activation{name}) where {name} = name
Base.show(io::IO, f::Activation) = print(io, nameof(f))
Base.print(io::IO, f::Activation) = print(io, nameof(f))
Base.show(io::IO, ::MIME"text/plain", f::Activation) = print(io, nameof(f), " (activation function)")

function activate(op::String, option::Union{Symbol,Nothing}, @nospecialize(x), @nospecialize value)
    settings = value === nothing ? Attributes() : [Attribute(option, value)]
    return run_op(op, Any[x], settings, 1)[1]
end

function (f::Activation)(x::Data, value::Union{Real,Symbol,Nothing} = nothing)
    value === nothing || f.option !== nothing || refuse(:argument, f, " takes one argument")
    return like_first(activate(f.op, f.option, x, value), x)
end
(f::Activation)(x::Element, values...) = Element(f(x.tensor, values...))
(f::Activation)(x::Real, values...) = of_number(f, float(x), values...)

Broadcast.broadcasted(f::Activation, x::AbstractArray{<:Union{Float16,Float32,Float64}}, values::Real...) = f(x, values...)

erfc(x::Float64) = ccall((:erfc, Base.Math.libm), Float64, (Float64,), x)

function gelu_of_number(x, form::Symbol)
    form === :tanh && return x * sigmoid(oftype(x, √(8 / π)) * (x + oftype(x, 0.044715) * x^3))
    form === :none || refuse(:argument, "the form of gelu is :none or :tanh, not :", form)
    return x * oftype(x, erfc(-Float64(x) / √2) / 2)
end

# Each has a formula for one number too, because a call to the library for each element of a fused loop costs microseconds.
for (name, op, option, default, formula) in (
    (:relu,        "relu",        nothing,         nothing, :(ifelse(x < 0, zero(x), x))),
    (:relu6,       "relu6",       nothing,         nothing, :(clamp(x, zero(x), oftype(x, 6)))),
    (:leakyrelu,   "leaky_relu",  :negative_slope, 0.01,    :(ifelse(x > 0, x, oftype(x, a) * x))),
    (:elu,         "elu",         :alpha,          1,       :(x > 0 ? x : oftype(x, a) * expm1(x))),
    (:celu,        "celu",        :alpha,          1,       :(x > 0 ? x : oftype(x, a) * expm1(x / oftype(x, a)))),
    (:selu,        "selu",        nothing,         nothing, :(oftype(x, 1.0507009873554805) * elu(x, 1.6732632423543772))),
    (:gelu,        "gelu",        :approximate,    :none,   :(gelu_of_number(x, a))),
    (:swish,       "silu",        nothing,         nothing, :(x * sigmoid(x))),
    (:mish,        "mish",        nothing,         nothing, :(x * tanh(softplus(x)))),
    (:hardswish,   "hardswish",   nothing,         nothing, :(x * hardsigmoid(x))),
    (:hardsigmoid, "hardsigmoid", nothing,         nothing, :(relu6(x + 3) / 6)),
    (:hardtanh,    "hardtanh",    nothing,         nothing, :(clamp(x, -one(x), one(x)))),
    (:sigmoid,     "sigmoid",     nothing,         nothing, :(x < 0 ? exp(x) / (1 + exp(x)) : inv(1 + exp(-x)))),
    (:logsigmoid,  "logsigmoid",  nothing,         nothing, :(-softplus(-x))),
    (:softplus,    "softplus",    nothing,         nothing, :(x < 0 ? log1p(exp(x)) : x + log1p(exp(-x)))),
    (:softsign,    "softsign",    nothing,         nothing, :(x / (1 + abs(x)))),
    (:tanhshrink,  "tanhshrink",  nothing,         nothing, :(x - tanh(x))),
    (:softshrink,  "softshrink",  :lambd,          0.5,     :(x - clamp(x, -oftype(x, a), oftype(x, a)))))
    optional = option === nothing ? () : (Expr(:kw, :a, QuoteNode(default)),)
    @eval const $name = $(Activation{name}(op, option))
    @eval of_number(::typeof($name), x, $(optional...)) = $formula
end

# These two keep an integer's type, as in NNlib.
(f::Union{typeof(relu),typeof(relu6)})(x::Union{Integer,Rational}) = f === relu ? max(x, zero(x)) : oftype(x, clamp(x, 0, 6))
