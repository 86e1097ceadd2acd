# A copy of a model and its inputs with tensors in place of the floating arrays, and the way back for results and gradients.

"A value beside its copy. `parts` has the same for its contents."
struct Reflection
    original::Any
    copy::Any
    parts::Vector{Reflection}
end

struct Mirror
    place::Device
    differentiating::Bool
    stand_ins::IdDict{Any,Tensor}     # for the arrays that have a tensor already
    sources::IdDict{Any,Source}
    tensors::Vector{Tensor}           # one for each place that holds an array, so that each has its own gradient
    generators::IdDict{Any,Any}       # with the states that they had
    types::Base.IdSet{DataType}       # of all that was copied
end

function Mirror(place::Device, differentiating::Bool, stand_ins::IdDict{Any,Tensor} = IdDict{Any,Tensor}())
    generators = IdDict{Any,Any}(Random.default_rng() => copy(Random.default_rng()))
    return Mirror(place, differentiating, stand_ins, IdDict{Any,Source}(), Tensor[], generators, Base.IdSet{DataType}())
end

"A layer as it acts inside or outside a gradient. A framework that finds this out by its own means adds methods."
in_mode(@nospecialize(layer), differentiating::Bool) = layer

"The model itself. An accelerated one shows the structure of what it wraps."
unwrapped(@nospecialize model) = model

function add_tensor!(mirror::Mirror, tensor::Tensor)
    push!(mirror.tensors, requires_grad!(tensor, mirror.differentiating))
    return tensor
end

function reflect_array!(mirror::Mirror, @nospecialize array::AbstractArray)
    (eltype(array) <: Integer || array isa AbstractRange) && return array
    is_float_array(array) && owner_of(array) isa Array || refuse(:type, "it has a ", summary(array), ", which no tensor can stand for")
    tensor = get(() -> add_tensor!(mirror, share_or_upload(array, mirror.place)), mirror.stand_ins, array)
    return Traced(tensor, get!(() -> Source(array, nothing), mirror.sources, array))
end

"A floating number has a gradient where it `is_input`. In a model it is a setting."
function reflect!(mirror::Mirror, @nospecialize(given), is_input::Bool, depth::Int = 0)
    value = unwrapped(given)
    depth < DEEPEST_MODEL || refuse(:unsupported, "it holds itself")
    value isa AbstractArray{<:Number} && return Reflection(value, reflect_array!(mirror, value), Reflection[])
    if value isa AbstractFloat && is_input && mirror.differentiating
        return Reflection(value, add_tensor!(mirror, Tensor(value; device = mirror.place)), Reflection[])
    end
    value isa Random.AbstractRNG && applicable(copy!, value, value) && get!(() -> copy(value), mirror.generators, value)
    inside = contents(value)
    if inside === nothing
        hides_arrays(value) && refuse(:type, "it keeps arrays in a ", nameof(typeof(value)))
        return Reflection(value, value, Reflection[])
    end
    push!(mirror.types, typeof(value))
    parts = Reflection[reflect!(mirror, each, is_input, depth + 1) for each in inside]
    copies = Any[part.copy for part in parts]
    twin = !ismutable(value) && are_identical(inside, copies) ? value : with_contents(value, copies)
    twin === nothing && value !== nothing && refuse(:type, "the fields of ", nameof(typeof(value)), " have types that only an Array fits")
    moded = in_mode(twin, mirror.differentiating)
    moded === twin || (parts = Reflection[Reflection(part.original, now, part.parts) for (part, now) in zip(parts, contents(moded))])
    return Reflection(value, moded, parts)
end

"Whether a value that is taken as a whole has floating arrays, whose gradients would be lost."
function hides_arrays(@nospecialize value)
    value isa Union{AbstractDict,AbstractSet} && return any(each -> holds_any(is_float_array, each), value)
    value isa Array && return any(i -> isassigned(value, i) && holds_any(is_float_array, value[i]), eachindex(value))
    value isa AbstractArray && return any(each -> holds_any(is_float_array, each), value)
    value isa Union{Module,Task,IO,Owner,Random.AbstractRNG,Type} && return false
    return any(i -> isdefined(value, i) && holds_any(is_float_array, getfield(value, i)), 1:nfields(value))
end

"A change to a copy would not reach the model."
function require_unchanged(reflection::Reflection)
    (; original, copy, parts) = reflection
    if copy !== original && ismutable(copy) && !(copy isa Union{Traced,Tensor})
        now = copy isa Dict && length(copy) == length(original) ? Any[get(copy, key, nothing) for key in keys(original)] : contents(copy)
        now !== nothing && are_identical(now, Any[part.copy for part in parts]) ||
            refuse(:unsupported, "it changes a ", nameof(typeof(original)), " that it holds")
    end
    foreach(require_unchanged, parts)
end

rewind_generators!(mirror::Mirror) = foreach(((generator, before),) -> copy!(generator, before), mirror.generators)

# ---- Results ----

is_result(@nospecialize value) = value isa Union{Traced,Tensor}

"The tensors in what a model has given, depth first."
function result_tensors!(found::Vector{Tensor}, @nospecialize value)
    is_result(value) && return push!(found, untraced(value))
    value isa AbstractArray{<:Number} && !(owner_of(value) isa Traced) && return found
    inside = contents(value)
    is_hidden = inside === nothing ? value isa AbstractArray{<:Number} || hides_arrays(value) :
                ismutable(value) && !(value isa Array) && holds_any(is_result, value)
    is_hidden && refuse(:unsupported, "it gives its results in a ", nameof(typeof(value)))
    foreach(part -> result_tensors!(found, part), something(inside, Any[]))
    return found
end

"The same value with arrays. Its reflection has the original where the model's result had a tensor."
function results_on_host(@nospecialize value)
    value isa Tensor && return Reflection(value, on_host(value), Reflection[])
    if value isa Traced
        return Reflection(untraced(value), value.source === nothing ? read_values(untraced(value)) : value.source.array, Reflection[])
    end
    holds_any(is_result, value) || return Reflection(nothing, value, Reflection[])
    parts = Reflection[results_on_host(part) for part in contents(value)]
    twin = with_contents(value, Any[part.copy for part in parts])
    twin === nothing && refuse(:type, "it gives its results in a ", typeof(value))
    return Reflection(nothing, twin, parts)
end

"Pairs each result with its gradient in `tangent`, which `unpack` turns into an array, a tuple, a named tuple or `nothing`."
function collect_seeds!(seeds::Vector{Pair{Tensor,Any}}, unpack, results::Reflection, @nospecialize tangent)
    given = results.original === nothing && isempty(results.parts) ? nothing : unpack(tangent)
    given === nothing && return seeds
    results.original isa Tensor && requires_grad(results.original) && push!(seeds, results.original => given)
    for (name, part) in zip(isempty(results.parts) ? Any[] : part_names(results.copy), results.parts)
        collect_seeds!(seeds, unpack, part, given isa NamedTuple ? get(given, name, nothing) : given[name])
    end
    return seeds
end

# ---- Gradients ----

"""
A gradient with the structure of the original, as Zygote has it. Each part goes through `finish(original, gradient, is_enclosed)`,
where the last tells whether an immutable struct holds it.
"""
function structured_gradient(finish, reflection::Reflection, grads::IdDict{Tensor,Any}, is_enclosed::Bool = false)
    (; original, copy, parts) = reflection
    if is_result(copy) && copy !== original
        found = get(grads, copy isa Traced ? copy.tensor : copy, nothing)
        return found === nothing ? nothing : finish(original, found, is_enclosed)
    end
    encloses = is_enclosed || !(ismutable(original) || original isa Tuple)
    inner = Any[structured_gradient(finish, part, grads, encloses) for part in parts]
    all(isnothing, inner) && return nothing
    original isa Tuple && return (inner...,)
    original isa Array && return reshape(map(identity, inner), size(original))
    names = part_names(original)
    return finish(original, original isa Dict ? Dict{Any,Any}(zip(names, inner)) : NamedTuple{(names...,)}((inner...,)), is_enclosed)
end
