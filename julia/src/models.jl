# A model is any value with layers or tensors in it. Its parts are found by walking its fields.

"A new tensor with the values of `array`, to be trained as part of the model that holds it."
parameter(array::AbstractArray; device = "cpu") = requires_grad!(upload(array, Briki.device(device)))
parameter(tensor::Tensor) = requires_grad!(consuming(copy, detach(tensor)))

const Part = Pair{String,Any}
const Parts = Vector{Part}

"""
    children(model)

The named parts of a model: by default its fields. Add a method that gives a named tuple to leave some out, or to
give them other names in files.
"""
function children(@nospecialize model)
    model isa Union{Number,AbstractString,Symbol,Type,Module,Task,IO,Owner,Activation} && return Parts()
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

"Adds the tensors and the cores of the layers, in PyTorch's order: a part's own tensors come before its children."
function find_leaves!(leaves::Parts, @nospecialize(model), prefix::String, ancestors::Vector{Any})
    model isa Tensor && return push!(leaves, prefix => model)
    model isa Layer && return push!(leaves, prefix => core(model))
    for ancestor in ancestors
        ancestor === model && return leaves
    end
    push!(ancestors, model)
    found = children(model)
    parts = found isa Parts ? found : as_parts(found)::Parts
    for tensors in (true, false), (name, part) in parts
        (part isa Tensor) == tensors && find_leaves!(leaves, part, joined(prefix, name), ancestors)
    end
    pop!(ancestors)
    return leaves
end

leaves(@nospecialize model) = find_leaves!(Parts(), model, "", Any[])
cores(@nospecialize model) = LayerCore[leaf for (_, leaf) in leaves(model) if leaf isa LayerCore]

"""
    state(model)
    state(optimizer)

All of its tensors, not copies, under PyTorch's keys.
"""
function state(@nospecialize model)
    found = State()
    for (prefix, leaf) in leaves(model)
        leaf isa Tensor && (found[prefix] = leaf)
        leaf isa LayerCore || continue
        for own in (leaf.parameters, leaf.buffers), (name, tensor) in own
            found[joined(prefix, name)] = tensor
        end
    end
    return found
end

"The tensors that require a gradient, or else the others. A tied one appears once."
function unique_state(@nospecialize(model), trained::Bool)
    found, seen = State(), Set{Pointer}()
    for (name, tensor) in state(model)::State
        requires_grad(tensor) == trained && !(address(tensor) in seen) && (found[name] = tensor)
        push!(seen, address(tensor))
    end
    return found
end

tensors_of(state::State) = Tensor[tensor for (_, tensor) in state]

"The model's tensors that require a gradient, each once."
parameters(@nospecialize model) = tensors_of(unique_state(model, true))

function require_parameters(@nospecialize model)
    found = parameters(model)
    isempty(found) && refuse(:argument, "the ", nameof(typeof(model)), " has nothing to train. Give it layers, or tensors from `parameter`")
    return found
end

"""
    load!(model, source; strict = true)

Copies in the values of a file, of a `state`, or of a dictionary of arrays. If sizes differ, or with `strict` names, the error
lists every difference and nothing has changed.
"""
load!(model, source; strict::Bool = true) = (assign!(state(model), as_state(source), strict); model)

as_state(source) = State(source)

"Makes dropout and normalisation act as in training, which a new layer does."
trainmode!(@nospecialize(model), training::Bool = true) = (foreach(own -> set_training!(own, training), cores(model)); model)

"Makes dropout and normalisation act as in inference."
testmode!(@nospecialize(model), testing::Bool = true) = trainmode!(model, !testing)

"Calls `f` without gradients and with the model in test mode, and then gives each layer its mode back."
function evaluating(f, @nospecialize model)
    modes = [own => is_training(own) for own in cores(model)]
    testmode!(model)
    try
        return nograd(f)
    finally
        foreach(setting -> set_training!(setting...), modes)
    end
end

flat(tensors::Vector{Tensor}) = run_op("parameters_to_vector", Vector{Any}(tensors), Attributes(), 1)[1]

"All parameters as one `Vector`, in the order of PyTorch's `parameters_to_vector`."
vector_params(@nospecialize model) = nograd(() -> take_array(flat(require_parameters(model))))

"Copies a vector like that of [`vector_params`](@ref) into the parameters."
set_vars!(@nospecialize(model), values::Union{AbstractVector,Tensor}) = (set_flat!(require_parameters(model), values); model)

function set_flat!(tensors::Vector{Tensor}, values::Union{AbstractVector,Tensor})
    nograd(() -> run_op("vector_to_parameters", Any[values, tensors...], Attributes(), 0))
    return nothing
end

# Moving and converting. Either `place` or `T` may be nothing, and `T` is only for floating values.

converted(tensor::Tensor, place, T) = call("to", tensor; device = place, dtype = is_floating(tensor) ? T : nothing)

function convert_in_place!(tensor::Tensor, place, T)
    nograd() do
        values, held = converted(tensor, place, T), grad(tensor)
        address(values) == address(tensor) && return
        set_data!(tensor, values)
        held === nothing || grad!(tensor, converted(held, place, T))
    end
    return tensor
end

function convert_in_place!(own::LayerCore, place, T)
    @checked bk_layer_to(context(), own.handle, (place === nothing ? C_NULL : place.pointer), (T === nothing ? 0 : type_code(T))::Int32)
    place === nothing || (own.device = place)
    return own
end

function move(@nospecialize(value), place::Union{Device,Nothing}, T::Union{DataType,Nothing})
    value isa Tensor && return converted(value, place, T)
    if value isa AbstractArray && eltype(value) <: Number
        return place !== nothing ? as_tensor(value, place) : eltype(value) <: AbstractFloat ? convert(AbstractArray{T}, value) : value
    elseif value isa Union{Tuple,NamedTuple,AbstractArray}
        return map(part -> part isa Tensor && is_parameter(part) ? convert_in_place!(part, place, T) : move(part, place, T), value)
    end
    for (_, leaf) in leaves(value)
        convert_in_place!(leaf::Union{Tensor,LayerCore}, place, T)
    end
    return value
end

(place::Device)(@nospecialize value) = move(value, place, nothing)

"Converts the floating values of an array or a tensor to `Float32`, or those of a model in place."
f32(@nospecialize value) = move(value, nothing, Float32)

"Like [`f32`](@ref), for `Float64`."
f64(@nospecialize value) = move(value, nothing, Float64)
