# Nested values, between Julia's containers and the library's.

const NONE_VALUE, BOOL_VALUE, INT_VALUE, FLOAT_VALUE, STRING_VALUE, TENSOR_VALUE, LIST_VALUE, TUPLE_VALUE, DICT_VALUE = Int32.(0:8)
const DEEPEST_VALUE = 100

is_container(@nospecialize value) = value isa Union{AbstractDict,NamedTuple,Tuple} || (value isa AbstractVector && !is_numeric(value))

"The library's form of `value`. The caller frees it, since it holds the tensors."
function new_value(@nospecialize(value), depth::Int = 0)
    depth <= DEEPEST_VALUE || refuse(:argument, "the value holds itself, or nests deeper than the limit of ", DEEPEST_VALUE)
    value === nothing && return Handle(@checked bk_value_from_int(NONE_VALUE::Int32, 0::Int64, _))
    if value isa Integer
        typemin(Int64) <= value <= typemax(Int64) || refuse(:argument, value, " does not fit in an Int64. Save it as a string")
        return Handle(@checked bk_value_from_int((value isa Bool ? BOOL_VALUE : INT_VALUE)::Int32, value::Int64, _))
    end
    value isa Real && return Handle(@checked bk_value_from_float(value::Float64, _))
    if value isa Union{AbstractString,Symbol}
        text = String(value)
        return Handle(@checked bk_value_from_string(text::Ptr{UInt8}, sizeof(text)::Int64, _))
    end
    (value isa Tensor || is_numeric(value)) && return Handle(@checked bk_value_from_tensor(as_stored(value), _))
    value isa State && return with_dict(dict -> Handle(@checked bk_value_from_dict(dict, _)), value)
    is_container(value) || return new_value(state_to_save(value), depth)
    kind = value isa Tuple ? TUPLE_VALUE : value isa AbstractVector ? LIST_VALUE : DICT_VALUE
    parts = Handle[]
    try
        for part in (kind == DICT_VALUE ? Iterators.flatten(pairs(value)) : value)
            push!(parts, new_value(part, depth + 1))
        end
        return Handle(@checked bk_value_from_parts(kind::Int32, Handles(parts), length(parts)::Int64, _))
    finally
        foreach(free!, parts)
    end
end

function with_value(f, @nospecialize value)
    handle = new_value(value)
    try
        return f(handle)
    finally
        free!(handle)
    end
end

"Takes over the library's value."
function take_value(pointer::Pointer)
    handle = Handle(pointer)
    try
        return from_library(handle)
    finally
        free!(handle)
    end
end

function from_library(handle::Handle)
    kind, count = Ref{Int32}(), Ref{Int64}()
    @checked bk_value_describe(handle, kind, count)
    if kind[] in (BOOL_VALUE, INT_VALUE)
        integer = Ref{Int64}()
        @checked bk_value_int(handle, integer)
        return kind[] == BOOL_VALUE ? integer[] != 0 : integer[]
    elseif kind[] == FLOAT_VALUE
        real = Ref{Float64}()
        @checked bk_value_float(handle, real)
        return real[]
    elseif kind[] == STRING_VALUE
        chars = Ref{Ptr{UInt8}}()
        @checked bk_value_string(handle, chars)
        return GC.@preserve handle unsafe_string(chars[], count[])
    end
    kind[] == NONE_VALUE && return nothing
    kind[] == TENSOR_VALUE && return adopt(@checked bk_value_tensor(handle, _))
    names, items, name = Any[], Any[], Ref(C_NULL)
    for index in 0:count[]-1
        push!(items, take_value(@checked bk_value_at(handle, index::Int64, name, _)))
        kind[] == DICT_VALUE && push!(names, take_value(name[]))
    end
    kind[] == DICT_VALUE || return kind[] == TUPLE_VALUE ? (items...,) : items
    is_state = !isempty(items) && all(each -> each isa String, names) && all(each -> each isa Tensor, items)
    return is_state ? State(zip(names, items)) : Dict{Any,Any}(zip(names, items))
end

function as_state(source::Dict{Any,Any})
    any(is_container, values(source)) || return State(source)
    return take_state(with_value(value -> @checked(bk_value_flatten(context(), value, _)), source))
end
