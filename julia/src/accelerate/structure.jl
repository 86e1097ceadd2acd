# Taking any value apart and putting it together with other parts, as a model with other arrays. No constructor runs.

const FRAMEWORKS = (:Flux, :NNlib, :Lux, :LuxCore, :LuxLib, :Zygote, :ZygoteRules, :ChainRules, :ChainRulesCore, :MLUtils, :MLCore,
                    :OneHotArrays, :Functors, :Optimisers, :MLDataDevices, :Static, :Statistics, :WeightInitializers)

is_user_code(home::Module) = !(nameof(Base.moduleroot(home)) in FRAMEWORKS) && author(home) === :user

"The values that `value` holds, or `nothing` if it is to be taken as a whole."
function contents(@nospecialize value)
    value isa Union{Number,AbstractString,Symbol,Type,Module,Task,IO,Owner,Layer,Random.AbstractRNG} && return nothing
    value isa Dict && return Any[values(value)...]
    if value isa AbstractArray
        value isa Array && !(eltype(value) <: Number) && all(i -> isassigned(value, i), eachindex(value)) || return nothing
        return Any[each for each in vec(value)]
    end
    is_open = value isa Union{Tuple,NamedTuple,Function,Base.RefValue,Core.Box,Pair,Some} || author(typeof(value).name.module) !== :standard
    is_open && all(i -> isdefined(value, i), 1:nfields(value)) || return nothing
    return Any[getfield(value, i) for i in 1:nfields(value)]
end

"Finds what the type parameters in `declared` must be for it to be `actual`."
function bind_parameters!(bound::IdDict{TypeVar,Any}, @nospecialize(declared), @nospecialize actual)
    declared isa Core.TypeofVararg && isdefined(declared, :T) && return bind_parameters!(bound, declared.T, actual)
    declared isa TypeVar && haskey(bound, declared) && return (bound[declared] = actual; nothing)
    declared isa Union && return foreach(each -> bind_parameters!(bound, each, actual), Any[declared.a, declared.b])
    declared isa DataType && actual isa DataType && declared.name === actual.name || return
    foreach((inner, found) -> bind_parameters!(bound, inner, found), declared.parameters, actual.parameters)
end

"The struct type like that of `value` whose fields can hold `parts`, or `nothing`."
function type_holding(@nospecialize(value), parts::Vector{Any})
    T = typeof(value)
    fits(S) = all(i -> parts[i] isa fieldtype(S, i), eachindex(parts))
    fits(T) && return T
    pattern = Base.unwrap_unionall(T.name.wrapper)
    bound = IdDict{TypeVar,Any}(zip(pattern.parameters, T.parameters))
    for (i, part) in enumerate(parts)
        part isa fieldtype(T, i) || bind_parameters!(bound, pattern.types[i], typeof(part))
    end
    S = try
        Core.apply_type(T.name.wrapper, Any[bound[each] for each in pattern.parameters]...)
    catch cause
        cause isa TypeError ? (return nothing) : rethrow()
    end
    return fits(S) ? S : nothing
end

"A new value like `value` with other [`contents`](@ref), or `nothing` if the types of its fields forbid that."
function with_contents(@nospecialize(value), parts::Vector{Any})
    value isa Tuple && return (parts...,)
    value isa NamedTuple && return NamedTuple{keys(value)}((parts...,))
    if value isa Union{Array,Dict}
        T = all(part -> part isa valtype(value), parts) ? valtype(value) : mapreduce(typeof, typejoin, parts)
        return value isa Array ? reshape(Vector{T}(parts), size(value)) : Dict{keytype(value),T}(zip(keys(value), parts))
    end
    T = type_holding(value, parts)
    return T === nothing ? nothing : @ccall jl_new_structv(T::Any, parts::Ptr{Any}, length(parts)::UInt32)::Any
end

"The same with some fields replaced."
function with_fields(@nospecialize(value); fields...)
    return with_contents(value, Any[get(fields, name, getfield(value, name)) for name in fieldnames(typeof(value))])
end

function part_names(@nospecialize value)
    value isa Dict && return Any[keys(value)...]
    return value isa Array ? Any[eachindex(value)...] : Any[fieldnames(typeof(value))...]
end

"Whether `f` holds for the value or for anything in it."
function holds_any(f, @nospecialize(value), depth::Int = 0)
    f(value) && return true
    return depth < DEEPEST_MODEL && any(part -> holds_any(f, part, depth + 1), something(contents(value), Any[]))
end

const DEEPEST_MODEL = 64 # which also ends the walk of a value that holds itself

is_float_array(@nospecialize value) = value isa AbstractArray{<:Union{Float16,Float32,Float64}} && !(value isa AbstractRange)

kind_of(@nospecialize value) = value isa Function && is_closure(value) ? site(value) : string(nameof(value isa Function ? value : typeof(value)))
