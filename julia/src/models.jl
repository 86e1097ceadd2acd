# What can be done with a whole model: its state, its mode, its flat vector and its device.

"A new tensor with the values of `array`, to be trained as part of the model that holds it."
parameter(array::AbstractArray; device = "cpu") = requires_grad!(upload(array, Briki.device(device)))
parameter(tensor::Tensor) = requires_grad!(consuming(copy, detach(tensor)))

"""
    state(model)
    state(optimizer)

All of its tensors, not copies, under PyTorch's keys. The output of a layer that a model has kept in training is not among them.
"""
state(@nospecialize model) = tensors_by_name(refuse_arrays(inventory(model)))

tensors_by_name(@nospecialize model) = tensors_by_name(inventory(model))
function tensors_by_name(found::Inventory)
    named = State()
    for (prefix, leaf) in found.leaves
        leaf isa Tensor && !(leaf.from_layer && leaf in found.cached) && (named[prefix] = leaf)
        leaf isa LayerCore || continue
        for own in (leaf.parameters, leaf.buffers), (name, tensor) in own
            named[joined(prefix, name)] = tensor
        end
    end
    return named
end

"The tensors that require a gradient, or else the others. A tied one appears once, and a cached one not at all."
unique_state(@nospecialize(model), trained::Bool) = unique_state(inventory(model), trained)
function unique_state(found::Inventory, trained::Bool)
    named, seen = State(), Set{Pointer}()
    for (name, tensor) in tensors_by_name(found)
        (tensor in found.cached || address(tensor) in seen) && continue
        requires_grad(tensor) == trained && (named[name] = tensor)
        push!(seen, address(tensor))
    end
    return named
end

tensors_of(state::State) = Tensor[tensor for (_, tensor) in state]

"The model's tensors that require a gradient, each once."
parameters(@nospecialize model) = tensors_of(unique_state(refuse_arrays(inventory(model)), true))

function require_parameters(@nospecialize(model); replaceable::Bool = false)
    found = tensors_of(unique_state(refuse_arrays(inventory(model); replaceable), true))
    isempty(found) && refuse(:argument, "the ", nameof(typeof(model)), " has nothing to train. Give it layers, or tensors from `parameter`")
    return found
end

"""
    load!(model, source; strict = true)

Copies in the values of a file, of a `state`, or of a dictionary of arrays. If sizes differ, or with `strict` names, the error
lists every difference and nothing has changed.
"""
load!(model, source; strict::Bool = true) = (assign!(load_target(model), as_state(source), strict); model)

load_target(@nospecialize model) = tensors_by_name(model)
as_state(source) = State(source)

const ModeSetting = Union{Bool,Symbol,Nothing}

"""
    trainmode!(model)
    trainmode!(model, :auto)

Makes dropout and normalisation always act as in training. In the automatic mode of a new layer they do so only while gradients
are noted, which is everywhere but under [`nograd`](@ref).
"""
function trainmode!(@nospecialize(model), training::ModeSetting = true)
    training isa Symbol && training !== :auto && refuse(:argument, "the mode is true, false or :auto, not :", training)
    foreach(own -> set_training!(own, training isa Bool ? training : nothing), cores(model))
    return model
end

"Makes dropout and normalisation always act as in inference. `testmode!(model, :auto)` undoes it: see [`trainmode!`](@ref)."
testmode!(@nospecialize(model), testing::ModeSetting = true) = trainmode!(model, testing isa Bool ? !testing : testing)

"Calls `f` without gradients and with the model in test mode, and then gives each layer its mode back."
function evaluating(f, @nospecialize model)
    forced = nograd(() -> filter(is_training, cores(model)))
    foreach(own -> set_training!(own, false), forced)
    try
        return nograd(f)
    finally
        foreach(own -> set_training!(own, true), forced)
    end
end

flat(tensors::Vector{Tensor}) = run_op("parameters_to_vector", Vector{Any}(tensors), Attributes(), 1)[1]

"All parameters as one `Vector`, in the order of PyTorch's `parameters_to_vector`."
function vector_params(@nospecialize model)
    trained = require_parameters(model)
    require_no_gradient_lost(trained[1])
    return nograd(() -> take_array(flat(trained)))
end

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
    @checked bk_layer_to(context(), own, address(place), (T === nothing ? 0 : type_code(T))::Int32)
    place === nothing || (own.device = place)
    return own
end

function move(@nospecialize(value), place::Union{Device,Nothing}, T::Union{DataType,Nothing})
    if value isa Tensor
        result = converted(value, place, T)
        return is_parameter(value) && address(result) == address(value) ? value : result # copies find ties by identity
    end
    if value isa AbstractArray && eltype(value) <: Number
        return place !== nothing ? share_or_upload(value, place) : eltype(value) <: AbstractFloat ? convert(AbstractArray{T}, value) : value
    elseif value isa Union{Tuple,NamedTuple,AbstractArray}
        return map(part -> part isa Tensor && is_parameter(part) ? convert_in_place!(part, place, T) : move(part, place, T), value)
    end
    found = inventory(value)
    for (_, leaf) in found.leaves
        leaf in found.cached || convert_in_place!(leaf::Union{Tensor,LayerCore}, place, T)
    end
    return value
end

(place::Device)(@nospecialize value) = move(value, place, nothing)

"Converts the floating values of an array or a tensor to `Float32`, or those of a model in place."
f32(@nospecialize value) = move(value, nothing, Float32)

"Like [`f32`](@ref), for `Float64`."
f64(@nospecialize value) = move(value, nothing, Float64)
