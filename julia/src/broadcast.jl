# Dot-broadcasts. Julia lines up the first dimensions and the library its last axes, which are the same ones.

"Stands for each element of a tensor at once, so that any function made of the supported ones can be broadcast."
struct Element
    tensor::Tensor
end

const Operand = Union{Element,Real}

unwrap(@nospecialize value) = value isa Element ? value.tensor : value
elementwise(op::String, @nospecialize(inputs...); settings...) = Element(promoting(op, Any[map(unwrap, inputs)...], attributes(settings)))

const WRAPPING_OPS = ("add", "sub", "mul", "bitwise_and", "bitwise_or", "bitwise_xor")

"Runs an op, and widens integers as Julia does where the library would wrap around: `true + true` is 2, and `0xff + 1` is 256."
function promoting(op::String, inputs::Vector{Any}, settings::Attributes = Attributes())
    # A condition stays as it is, and a power keeps the type of its base.
    promoted = op == "where" ? (2:3) : op == "pow" ? (1:0) : (1:length(inputs))
    T = Bool
    for i in promoted
        T = promote_type(T, eltype(inputs[i]))
        T <: Integer || return run_op(op, inputs, settings, 1)[1]
    end
    # Julia compares and divides signed and unsigned integers by value, although their common type is unsigned.
    by_value = T <: Unsigned && !(op in WRAPPING_OPS) && any(i -> eltype(inputs[i]) <: Signed, promoted)
    wide = !(T <: Stored) || by_value || (T === Bool && op in ("add", "sub", "neg")) ? Int64 : T
    for i in promoted
        inputs[i] isa Tensor && eltype(inputs[i]) !== wide && (inputs[i] = cast(wide, inputs[i]))
    end
    return run_op(op, inputs, settings, 1)[1]
end

"The ops that Base has under other names."
const BASE_NAMES = Dict(
    "square" => :abs2, "reciprocal" => :inv, "neg" => :-, "logical_not" => :!, "bitwise_not" => :~,
    "add" => :+, "sub" => :-, "mul" => :*, "div" => :/, "pow" => :^, "maximum" => :max, "minimum" => :min, "atan2" => :atan,
    "remainder" => :mod, "fmod" => :rem, "floor_divide" => :fld, "eq" => :(==), "ne" => :!=, "lt" => :<, "le" => :<=,
    "gt" => :>, "ge" => :>=, "bitwise_and" => :&, "bitwise_or" => :|, "bitwise_xor" => :xor)

base_name(op::String) = get(BASE_NAMES, op, Base.isexported(Base, Symbol(op)) ? Symbol(op) : nothing)
ops_in_base(arity) = [base_name(op) => op for (op, count) in ELEMENTWISE_OPS if count == arity && base_name(op) !== nothing]

const UNARY_OPS = filter(each -> each.first !== :abs2, ops_in_base(1)) # complex.jl has that
const BINARY_OPS = [ops_in_base(2); [BASE_NAMES[op] => op for op in ("add", "sub", "div", "pow")]]

for (f, op) in UNARY_OPS
    @eval Base.$f(x::Element) = elementwise($op, x)
end
for (A, B) in ((Element, Element), (Element, Real), (Real, Element))
    for (f, op) in BINARY_OPS
        @eval Base.$f(x::$A, y::$B) = elementwise($op, x, y)
    end
    @eval Base.div(x::$A, y::$B) = elementwise("div", x, y; rounding_mode = :trunc)
end
for T in Base.uniontypes(Stored)
    @eval (::Type{$T})(x::Element) = elementwise("to", x; dtype = $T)
end

Base.:+(x::Element) = x
Base.literal_pow(::typeof(^), x::Element, ::Val{power}) where {power} = power == 2 ? elementwise("square", x) : x^power
Base.float(x::Element) = is_inexact(x.tensor) ? x : Float32(x)
Base.zero(x::Element) = elementwise("zeros_like", x)
Base.one(x::Element) = elementwise("ones_like", x)
Base.clamp(x::Element, low::Operand, high::Operand) = elementwise("clamp", x, low, high)
Base.ifelse(condition::Element, x::Operand, y::Operand) = elementwise("where", condition, x, y)
Base.oftype(::Element, value::Operand) = value # a number takes the tensor's type anyway
Base.iszero(x::Element) = x == 0
Base.exp10(x::Element) = 10.0^x

function composed_asinh(x::Element)
    side = ifelse(x < 0, -one(x), one(x))
    large, small = max(side * x, 1), min(side * x, 100) # so that the branch not taken stays finite
    return side * ifelse(large > 100, log(large) + log1p(sqrt(1 + abs2(inv(large)))), log1p(small + small^2 / (1 + sqrt(1 + small^2))))
end
Base.asinh(x::Element) = composed_asinh(float(x))
Base.acosh(x::Element) = log(x) + log1p(sqrt(x - 1) * sqrt(x + 1) / x)

struct TensorStyle <: Broadcast.BroadcastStyle end

Broadcast.broadcastable(tensor::Tensor) = tensor
Broadcast.BroadcastStyle(::Type{Tensor}) = TensorStyle()
Broadcast.BroadcastStyle(::TensorStyle, ::Broadcast.AbstractArrayStyle) = TensorStyle()
Broadcast.instantiate(tree::Broadcast.Broadcasted{TensorStyle}) = tree

function apply(@nospecialize(f), elements::Vector{Any})
    result = try
        f(elements...)
    catch cause
        on_element = (cause isa MethodError && any(each -> each isa Element, cause.args)) ||
                     (cause isa TypeError && cause.got isa Element)
        on_element || rethrow()
        refuse(:unsupported, "cannot broadcast ", f, " over a tensor. It may use arithmetic, Base's elementary functions ",
               "and activations, and ifelse in place of a branch")
    end
    result isa Element || refuse(:unsupported, "cannot broadcast ", f, " over a tensor, as it gives a ", typeof(result))
    return result.tensor
end

function Base.copy(@nospecialize tree::Broadcast.Broadcasted{TensorStyle})
    given = Any[tree.args...]
    values = Any[each isa Ref ? each[] : Broadcast.materialize(each) for each in given]
    place = device_among(values)
    for (i, value) in enumerate(values)
        value isa AbstractArray && (values[i] = as_tensor(value, place))
    end
    result = apply(tree.f, Any[value isa Tensor ? Element(value) : value for value in values])
    any(value -> value === result, values) && (result = copy(result))
    for (before, value) in zip(given, values)
        value isa Tensor && before isa Union{AbstractArray,Broadcast.Broadcasted} && !(before isa StandsForTensor) && free!(value)
    end
    return result
end

Broadcast.materialize!(target::Tensor, @nospecialize tree::Broadcast.Broadcasted{<:Any}) = setting(() -> store!(target, tree), target)

function store!(target::Tensor, @nospecialize tree::Broadcast.Broadcasted)
    tree.f === identity && !(tree.args[1] isa Broadcast.Broadcasted) && return call!("copy", target, tree.args[1])
    values = Broadcast.materialize(tree)
    call!("copy", target, values)
    values isa Tensor && free!(values)
    return target
end
Broadcast.materialize!(target::Tensor, value) = setting(() -> call!("copy", target, value), target)

function Broadcast.materialize!(target::AbstractArray, tree::Broadcast.Broadcasted{TensorStyle})
    return target .= take_array(copy(tree))
end

Base.map(f, tensor::Tensor) = f.(tensor)
