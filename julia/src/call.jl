# The op call, through which every eager op passes.

const Attribute = Pair{Symbol,Any}
const Attributes = Vector{Attribute}

"Keywords as a list, by way of `getfield` so that no set of keywords needs code of its own."
attributes(options::Base.Pairs) = attributes(values(options))
function attributes(@nospecialize options::NamedTuple)
    settings = Attributes()
    for i in 1:nfields(options)
        push!(settings, Attribute(fieldname(typeof(options), i), getfield(options, i)))
    end
    return settings
end

function set_attribute(attrs::Handle, name::Symbol, @nospecialize value)
    value isa Type && (value = type_code(value))
    name === :device && (value = device(value))
    if value isa Union{AbstractString,Symbol,Device}
        return @checked bk_attrs_set_string(attrs, name::Cstring, (string(value)::String)::Cstring)
    end
    values = value isa Union{Tuple,AbstractVector} ? Any[value...] : Any[value]
    if any(each -> each isa Symbolic, values) && all(each -> each isa Real, values)
        numbers = Handles(Handle[number_of(each) for each in values])
        @checked bk_attrs_set_numbers(context(), attrs, name::Cstring, numbers, length(values)::Int32)
    elseif all(each -> each isa Integer, values)
        @checked bk_attrs_set_ints(attrs, name::Cstring, Vector{Int64}(values), length(values)::Int32)
    elseif all(each -> each isa Real, values)
        @checked bk_attrs_set_floats(attrs, name::Cstring, Vector{Float64}(values), length(values)::Int32)
    else
        refuse(:type, name, " cannot be ", repr(value))
    end
end

"Leaves out the values that are `nothing`."
function new_attrs(settings::Attributes)
    attrs = Handle(@checked bk_attrs_new(C_NULL, _))
    for (name, value) in settings
        value === nothing || set_attribute(attrs, name, value)
    end
    return attrs
end

function operand(@nospecialize(value), place::Device)
    value isa Union{Tensor,Nothing} && return value
    value isa Symbolic && return adopt(retain(address(value.number)))
    value isa Bool && return adopt(@checked bk_number_bool(value::Int32, _))
    value isa Integer && return adopt(@checked bk_number_int((Int64(value)::Int64)::Int64, _))
    value isa Real && return adopt(@checked bk_number_float((Float64(value)::Float64)::Float64, _))
    value isa Complex && return adopt(@checked bk_number_complex(Float64(real(value))::Float64, Float64(imag(value))::Float64, _))
    value isa AbstractArray && return as_tensor(value, place)::Tensor
    refuse(:type, "expected a tensor, an array or a number, not a ", typeof(value))
end

"Where the arrays among `inputs` go: to the first tensor's device."
function device_among(inputs::Vector{Any}, fallback::Union{Device,Nothing} = nothing)
    for input in inputs
        input isa Union{Tensor,StandsForTensor} && return device(input)
    end
    return fallback === nothing ? cpu() : fallback
end

"Calls `f` with `inputs` as a C array of tensors, and then frees those that it had to make."
function with_operands(f, inputs::Vector{Any}, place::Device = device_among(inputs))
    relieve_pressure()
    operands = Union{Tensor,Nothing}[operand(input, place) for input in inputs]
    result = f(Handles(operands))
    for (input, made) in zip(inputs, operands)
        made === input || input isa StandsForTensor || free!(made::Tensor)
    end
    return result
end

"An output `count` of -1 stores the result in the first input."
function run_op(op::String, inputs::Vector{Any}, settings::Attributes, count::Int)
    attrs, outputs = isempty(settings) ? nothing : new_attrs(settings), fill(C_NULL, max(count, 0))
    with_operands(inputs) do operands
        passed = attrs === nothing ? C_NULL : address(attrs)
        GC.@preserve attrs if count < 0
            @checked bk_call_in_place(context(), op::Cstring, operands, length(inputs)::Int32, passed)
        else
            @checked bk_call(context(), op::Cstring, operands, length(inputs)::Int32, passed, outputs, count::Int32)
        end
    end
    attrs === nothing || free!(attrs)
    return Tensor[adopt(output) for output in outputs]
end

"""
    call(op, inputs...; attributes...)

Runs any op of the library by name, and gives its first output. An input is a tensor, an array, a number or `nothing`.
Nothing is translated: axes and indices count from 0, and shapes are Julia's sizes reversed.
"""
@inline call(op, inputs...; settings...) = run_op(String(op), Any[inputs...], attributes(settings), 1)[1]

"Like [`call`](@ref), and gives the first `count` outputs."
function call_outputs(op, count::Integer, @nospecialize(inputs...); settings...)
    count >= 0 || refuse(:argument, "an op cannot give ", count, " outputs")
    return run_op(String(op), Any[inputs...], attributes(settings), Int(count))
end

"Like [`call`](@ref), and stores the output in `target`, the op's first input."
@inline function call!(op, target::Tensor, inputs...; settings...)
    run_op(String(op), Any[target, inputs...], attributes(settings), -1)
    return target
end

"JSON that lists every op with its inputs and attributes."
describe_ops() = take_text(@checked bk_ops_describe(_))

"A function that was given only arrays gives an array."
@inline like_inputs(result::Tensor, inputs...) = as_array(result, first_held(inputs...))

"The same with the `rank` of the array, whose type Julia can then infer."
@inline function like_inputs(result::Tensor, ::Val{rank}, inputs...) where {rank}
    T, given = promote_type(map(floating_type, inputs)...), like_inputs(result, inputs...)
    return first_held(inputs...) !== nothing ? given : T === Union{} ? given::Array{<:Any,rank} : convert(Array{T,rank}, given)::Array{T,rank}
end

first_held() = nothing
first_held(input, rest...) = input isa Union{Tensor,StandsForTensor} ? input : first_held(rest...)

as_array(result::Tensor, ::Tensor) = result
as_array(result::Tensor, ::Nothing) = take_array(result)

floating_type(::AbstractArray{T}) where {T<:AbstractFloat} = T
floating_type(_) = Union{}

"For a result with as many dimensions as the first input."
@inline like_first(result::Tensor, x::AbstractArray, rest...) = like_inputs(result, Val(ndims(x)), x, rest...)
like_first(result::Tensor, ::Tensor, rest...) = result

"Calls `f` on a tensor that nothing else refers to, and frees it unless it is the result."
function consuming(f::F, tensor::Tensor) where {F}
    result = f(tensor)::Tensor
    result === tensor || free!(tensor)
    return result
end
