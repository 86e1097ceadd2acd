# A model is any value with layers or tensors in it. Its parts are found by walking its fields.

const Part = Pair{String,Any}
const Parts = Vector{Part}

"""
    children(model)

The named parts of a model: by default its fields. Add a method that gives a named tuple to leave some out, or to
give them other names in files.
"""
function children(@nospecialize model)
    model isa Union{Number,AbstractString,Symbol,Type,Module,Task,IO,Owner,Activation,Random.AbstractRNG} && return Parts()
    parts = Parts()
    for i in 1:nfields(model)
        isdefined(model, i) && push!(parts, Part(string(fieldname(typeof(model), i)), getfield(model, i)))
    end
    return parts
end
function children(@nospecialize list::Union{Tuple,AbstractArray})
    list isa AbstractArray{<:Number} && return Parts()
    return [Part(string(i - 1), each) for (i, each) in enumerate(Any[list...])]
end
children(dict::AbstractDict) = sort!(Part[string(name) => each for (name, each) in dict]; by = first)
children(state::State) = Part[state...]

# The places are those of the same nn.Sequential, in which an activation is a layer of its own.
function children(chain::Chain)
    parts, place = Parts(), 0
    for (i, layer) in enumerate(chain.layers)
        push!(parts, Part(isempty(chain.names) ? string(place) : String(chain.names[i]), layer))
        place += layer isa Layer && core(layer).activation !== identity ? 2 : 1
    end
    return parts
end

joined(prefix::String, name::String) = isempty(prefix) || isempty(name) ? prefix * name : prefix * "." * name

as_parts(named) = Part[String(name) => part for (name, part) in (named isa NamedTuple ? pairs(named) : named)]

"How a model holds one of its parts."
struct Holding
    in_struct::Bool   # and not only in tuples, vectors and dictionaries
    replaceable::Bool # a forward pass could have put it there
    in_closure::Bool
end

is_closure(@nospecialize value) = value isa Union{Base.Fix1,Base.Fix2} || startswith(String(nameof(typeof(value))), '#')

function holding(@nospecialize(holder), outer::Holding)
    holder isa Union{Tuple,NamedTuple} && return outer
    holder isa Union{AbstractArray,AbstractDict,Ref,Core.Box} && return Holding(outer.in_struct, outer.in_struct, outer.in_closure)
    return Holding(true, ismutable(holder), is_closure(holder))
end

"All that a walk finds, by name."
struct Inventory
    leaves::Parts                     # tensors and the cores of layers, in PyTorch's order: own tensors before children
    cached::Base.IdSet{Tensor}        # results of ops that the model has kept, which are no parameters
    arrays::Parts                     # floating arrays in fields that never change
    replaceable_arrays::Parts         # and in those that may, so that each might be an input which the model has kept
end

function is_among(@nospecialize(value), others::Vector{Any})
    for other in others
        other === value && return true
    end
    return false
end

function take_stock!(found::Inventory, @nospecialize(model), prefix::String, held::Holding, ancestors::Vector{Any})
    if model isa Tensor
        held.replaceable && is_freed(model) && return found
        held.replaceable && has_history(model) && push!(found.cached, model)
        push!(found.leaves, prefix => model)
    elseif model isa Layer
        push!(found.leaves, prefix => core(model))
    elseif model isa AbstractArray{<:AbstractFloat}
        held.in_closure || model isa AbstractRange || push!(held.replaceable ? found.replaceable_arrays : found.arrays, prefix => model)
    elseif !is_among(model, ancestors)
        push!(ancestors, model)
        named, inner = children(model), holding(model, held)
        parts = named isa Parts ? named : as_parts(named)::Parts
        for tensors in (true, false), (name, part) in parts
            (part isa Tensor) == tensors && take_stock!(found, part, joined(prefix, name), inner, ancestors)
        end
        pop!(ancestors)
    end
    return found
end

function inventory(@nospecialize model)
    return take_stock!(Inventory(Parts(), Base.IdSet{Tensor}(), Parts(), Parts()), model, "", Holding(false, false, false), Any[])
end

leaves(@nospecialize model) = inventory(model).leaves
cores(@nospecialize model) = LayerCore[leaf for (_, leaf) in leaves(model) if leaf isa LayerCore]

"Flux would train a model's arrays, but arithmetic on an array never reaches the library."
function refuse_arrays(arrays::Parts)
    isempty(arrays) && return
    refuse(:type, "the model holds a plain array as ", join(repr.(first.(arrays)), ", "), ", which can be neither trained nor saved. ",
           "Use parameter(array) to train it or Tensor(array) for a constant, or leave it out with a method of Briki.children")
end

function refuse_arrays(found::Inventory; replaceable::Bool = false)
    refuse_arrays(replaceable ? [found.arrays; found.replaceable_arrays] : found.arrays)
    return found
end
