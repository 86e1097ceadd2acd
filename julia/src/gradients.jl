const RETAIN_GRAPH, CREATE_GRAPH, ALLOW_UNUSED = 1, 2, 4

function requires_grad(tensor::Tensor)
    required = Ref{Int32}()
    @checked bk_tensor_history(tensor, required, C_NULL)
    return required[] != 0
end

"Starts or stops the noting of gradients for a tensor. Stopping freezes a parameter."
requires_grad!(tensor::Tensor, required::Bool = true) = (@checked bk_tensor_set_requires_grad(tensor, required::Int32); tensor)

has_history(tensor::Tensor) = (@checked bk_tensor_history(tensor, C_NULL, _)) != C_NULL
is_parameter(tensor::Tensor) = requires_grad(tensor) && !has_history(tensor)

"What `backward!` has added up for a tensor, or `nothing`."
grad(tensor::Tensor) = adopt_or_nothing(@checked bk_tensor_grad(context(), tensor, _))

"Replaces a tensor's gradient, or clears it with `nothing`."
function grad!(tensor::Tensor, value::Union{Data,Nothing})
    given = value isa AbstractArray ? upload(value, device(tensor)) : value
    @checked bk_tensor_set_grad(context(), tensor, something(given, C_NULL))
    return tensor
end

"Makes `backward!` keep the gradient of a tensor that is the result of an op."
retain_grad!(tensor::Tensor) = (@checked bk_tensor_retain_grad(tensor); tensor)

graph_flags(retain_graph::Bool, create_graph::Bool) = RETAIN_GRAPH * retain_graph + CREATE_GRAPH * create_graph

"""
    backward!(loss, seed = nothing; create_graph = false, retain_graph = create_graph)

Adds the gradient of `loss` to that of each parameter that it came from. A `loss` of several elements needs a `seed`.
"""
function backward!(loss::Tensor, seed::Union{Data,Nothing} = nothing; create_graph::Bool = false, retain_graph::Bool = create_graph)
    with_operands(Any[seed], device(loss)) do seeds
        @checked_once bk_backward(context(), Handles([loss]), seeds, 1::Int32, graph_flags(retain_graph, create_graph)::Int32)
    end
    return nothing
end

"The gradient of `root` for each of `sources`, or `nothing` for one that it does not depend on."
function gradients_if_used(root::Tensor, @nospecialize(seed), sources::Vector{Tensor}, flags::Int)
    grads = fill(C_NULL, length(sources))
    requires_grad(root) && with_operands(Any[seed], device(root)) do seeds
        @checked_once bk_gradients(context(), Handles([root]), seeds, 1::Int32, Handles(sources), length(sources)::Int32,
                                   (flags | ALLOW_UNUSED)::Int32, grads)
    end
    return Union{Tensor,Nothing}[adopt_or_nothing(found) for found in grads]
end

"The same, with zeros in place of `nothing`."
function gradients(root::Tensor, @nospecialize(seed), sources::Vector{Tensor}, flags::Int)
    return Tensor[@something(found, zero(source)) for (found, source) in zip(gradients_if_used(root, seed, sources, flags), sources)]
end

"A tensor of its own for an argument, so that the same one passed twice has two gradients. Its history shows it to be no parameter."
function variable(@nospecialize(value), place::Device)
    tensor = value isa Real ? Tensor(value; device = place) : as_tensor(value, place)
    tracked = requires_grad(tensor) ? tensor : requires_grad!(detach(tensor))
    return withmode(() -> call("expand", tracked; shape = shape(tracked)), :grad, true)::Tensor
end

is_variable(@nospecialize value) = value isa Tensor ? is_inexact(value) :
    value isa Union{AbstractFloat,AbstractArray{<:AbstractFloat},AbstractArray{<:Complex{<:AbstractFloat}}}

function device_of_arguments(arguments::Vector{Any})
    for (_, leaf) in leaves(arguments)
        return leaf isa Tensor ? device(leaf) : (leaf::LayerCore).device
    end
    return cpu()
end

"""
Calls `f` with gradients noted, and with an error for reading a value that has one. Gives its result, and the arrays that it
passed to layers.
"""
function differentiating(@nospecialize f)
    own = context()
    nested, own.differentiating = own.differentiating, true
    try
        return Pair{Any,Base.IdSet{Any}}(withmode(f, :grad, true), copy(own.inputs))
    finally
        own.differentiating = nested
        nested || empty!(own.inputs)
    end
end

note_input(@nospecialize x) = (x isa AbstractArray && context().differentiating && push!(context().inputs, x); nothing)

"Maps the values in nested tuples, vectors and dictionaries."
function map_nested(@nospecialize(f), @nospecialize value)
    value isa Union{Tuple,NamedTuple} && return map(each -> map_nested(f, each), value)
    value isa AbstractDict && return Dict(name => map_nested(f, each) for (name, each) in value)
    return value isa AbstractArray && !(eltype(value) <: Number) ? map(each -> map_nested(f, each), value) : f(value)
end

"An argument of `gradient`, and the tensors whose gradients make up its own."
struct Argument
    given::Any
    passed::Any
    variables::Vector{Tensor} # that stand for its floating arrays and numbers. A model has none.
    before::Inventory         # the call
end

function Argument(@nospecialize(given), place::Device)
    found, variables = inventory(given), Tensor[]
    if given isa Tensor || isempty(found.leaves)
        passed = map_nested(given) do each
            is_variable(each) && return last(push!(variables, variable(each, place)))
            refuse_arrays(inventory(each))
            return each
        end
        isempty(variables) || return Argument(given, passed, variables, found)
    end
    return Argument(given, given, variables, refuse_arrays(found))
end

"A model's parameters after the call. A result of ops that it held all along, such as a weight after an inner step, counts too."
function named_sources(argument::Argument, inputs::Base.IdSet{Any})
    found = inventory(argument.given)
    setdiff!(found.cached, argument.before.cached)
    earlier = Any[array for (_, array) in argument.before.replaceable_arrays]
    refuse_arrays(Part[name => array for (name, array) in found.replaceable_arrays if is_among(array, earlier) && !(array in inputs)])
    return unique_state(found, true)
end

"Takes the argument's share from the start of `grads`, and gives it the argument's form."
function take_gradient!(grads::Vector, argument::Argument, sources::State, as_tensors::Bool)
    if isempty(argument.variables)
        named = State()
        for (name, source) in sources
            found = popfirst!(grads)
            found === nothing && source in argument.before.cached || (named[name] = @something found zero(source))
        end
        return isempty(named) ? nothing : named
    end
    return map_nested(argument.given) do each
        is_variable(each) || return nothing
        source = popfirst!(argument.variables)
        found = @something popfirst!(grads) zero(source)
        return as_tensors || each isa Tensor ? found : on_host(found)
    end
end

function differentiate(@nospecialize(f), given::Vector{Any}, create_graph::Bool)
    place = device_of_arguments(given)
    arguments = Argument[Argument(each, place) for each in given]
    passed = Any[each.passed for each in arguments]
    value, inputs = differentiating(() -> f(passed...))
    loss = value isa Union{Tuple,NamedTuple} && !isempty(value) ? first(value) : value
    loss isa Tensor || refuse(:autograd, "the function must give a tensor, not a ", typeof(loss), ". What is read on the host has no gradient")
    length(loss) == 1 || refuse(:autograd, "the function must give one number, not a ", summary(loss))
    named, sources = State[isempty(each.variables) ? named_sources(each, inputs) : State() for each in arguments], Tensor[]
    for i in eachindex(arguments)
        append!(sources, arguments[i].variables, tensors_of(named[i]))
    end
    keeps = create_graph || context().differentiating
    found = gradients_if_used(loss, nothing, sources, graph_flags(keeps, keeps))
    grads = Any[take_gradient!(found, arguments[i], named[i], keeps) for i in eachindex(arguments)]
    return Pair{Any,Tuple}(value, (grads...,))
end

"""
    withgradient(f, arguments...; create_graph = false)

Like [`gradient`](@ref), and gives `(; val, grad)`. `f` may give a tuple that starts with the loss.
"""
function withgradient(@nospecialize(f), @nospecialize(arguments...); create_graph::Bool = false)
    val, grad = differentiate(f, Any[arguments...], create_graph)
    return (; val, grad)
end

"""
    gradient(f, arguments...; create_graph = false)

A tuple with the gradient of `f(arguments...)` for each argument: a tensor for a tensor, an array for an array, a `State` with
the parameters' names for a model, and `nothing` for the rest. `f` gets floating arrays and numbers as tensors. A tuple,
named tuple, vector or dictionary of them gets the same of gradients.

The result can be differentiated again with `create_graph`, or inside another `gradient`.
"""
function gradient(@nospecialize(f), @nospecialize(arguments...); create_graph::Bool = false)
    return differentiate(f, Any[arguments...], create_graph)[2]
end

"""
    pullback(f, arguments...; options...)

For a function of this package on plain arrays: its result, and a function from the result's gradient to a tuple of the
arguments' gradients, with `nothing` for those that have none.
"""
function pullback(@nospecialize(f), @nospecialize(arguments...); options...)
    passed = Any[each isa AbstractArray{<:AbstractFloat} ? variable(each, cpu()) : each for each in arguments]
    sources = Tensor[each for each in passed if each isa Tensor]
    isempty(sources) && return f(arguments...; options...), _ -> map(_ -> nothing, arguments)
    y = withmode(() -> f(passed...; options...), :grad, true)::Tensor
    function back(dy)
        seed = convert(AbstractArray{eltype(y)}, dy isa Number ? fill(dy) : dy)
        found = gradients(y, seed, sources, RETAIN_GRAPH)
        return Tuple(Any[each isa Tensor ? take_array(popfirst!(found)) : nothing for each in passed])
    end
    return on_host(y), back
end
