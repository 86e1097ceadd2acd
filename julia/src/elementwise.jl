# The elementwise ops that neither Base nor this package has a function for, such as `Briki.erf`.

"An elementwise op. It takes tensors, arrays and numbers, with or without a dot, and the op's attributes as keywords."
struct Elementwise <: Function
    op::String
end

Base.nameof(f::Elementwise) = Symbol(f.op)
Base.show(io::IO, f::Elementwise) = print(io, "Briki.", f.op)
Base.show(io::IO, ::MIME"text/plain", f::Elementwise) = show(io, f)

function (f::Elementwise)(inputs...; settings...)
    any(each -> each isa Element, inputs) && return elementwise(f.op, inputs...; settings...)
    any(each -> each isa Data, inputs) && return like_inputs(call(f.op, inputs...; settings...), inputs...)
    return only(take_array(call(f.op, map(fill, promote(inputs...))...; settings...)))
end

# One call for the whole array, and not one for each element.
Broadcast.broadcasted(f::Elementwise, x::AbstractArray{<:Stored}) = f(x)

for (op, _) in ELEMENTWISE_OPS
    name = Symbol(op)
    (base_name(op) !== nothing || isdefined(@__MODULE__, name)) && continue
    @eval const $name = Elementwise($op)
    VERSION >= v"1.11" && eval(Expr(:public, name))
end
