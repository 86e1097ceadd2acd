const RETAIN_GRAPH, CREATE_GRAPH, ALLOW_UNUSED = 1, 2, 4

function requires_grad(tensor::Tensor)
    required = Ref{Int32}()
    @checked bk_tensor_history(tensor, required, C_NULL)
    return required[] != 0
end

"Starts or stops the noting of gradients for a tensor. Stopping freezes a parameter."
requires_grad!(tensor::Tensor, required::Bool = true) = (@checked bk_tensor_set_requires_grad(tensor, required::Int32); tensor)

is_parameter(tensor::Tensor) = requires_grad(tensor) && (@checked bk_tensor_history(tensor, C_NULL, _)) == C_NULL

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

"The gradient of `root` for each of `sources`, which is zero for one that it does not depend on."
function gradients(root::Tensor, @nospecialize(seed), sources::Vector{Tensor}, flags::Int)
    grads = fill(C_NULL, length(sources))
    requires_grad(root) && with_operands(Any[seed], device(root)) do seeds
        @checked_once bk_gradients(context(), Handles([root]), seeds, 1::Int32, Handles(sources), length(sources)::Int32,
                                   (flags | ALLOW_UNUSED)::Int32, grads)
    end
    return Tensor[found == C_NULL ? zero(source) : adopt(found) for (found, source) in zip(grads, sources)]
end

"A tensor of its own for an argument, so that the same one passed twice has two gradients."
function variable(@nospecialize(value), place::Device)
    value isa Tensor || return requires_grad!(value isa Real ? Tensor(value; device = place) : as_tensor(value, place))
    return requires_grad(value) ? call("expand", value; shape = shape(value)) : requires_grad!(detach(value))
end

is_variable(@nospecialize value) = value isa Tensor ? is_floating(value) : value isa Union{AbstractFloat,AbstractArray{<:AbstractFloat}}

function device_of_arguments(arguments::Vector{Any})
    for (_, leaf) in leaves(arguments)
        return leaf isa Tensor ? device(leaf) : (leaf::LayerCore).device
    end
    return cpu()
end

function differentiate(@nospecialize(f), arguments::Vector{Any}, create_graph::Bool)
    place, own, recording = device_of_arguments(arguments), context(), mode(:grad)
    nested, own.differentiating = own.differentiating, true
    value, trained = try
        mode!(:grad, true)
        passed = Any[is_variable(each) ? variable(each, place) : each for each in arguments]
        f(passed...), State[unique_state(each, true) for each in passed]
    finally
        own.differentiating = nested
        mode!(:grad, recording)
    end
    loss = value isa Union{Tuple,NamedTuple} && !isempty(value) ? first(value) : value
    loss isa Tensor || refuse(:autograd, "the function must give a tensor, not a ", typeof(loss), ". What is read on the host has no gradient")
    length(loss) == 1 || refuse(:autograd, "the function must give one number, not a ", summary(loss))
    sources = Tensor[tensor for each in trained for (_, tensor) in each]
    keeps = create_graph || nested
    found = gradients(loss, nothing, sources, graph_flags(keeps, keeps))
    grads = Any[]
    for (argument, named) in zip(arguments, trained)
        for name in named.names
            named[name] = popfirst!(found)
        end
        result = isempty(named) ? nothing : is_variable(argument) ? named[""] : named
        push!(grads, result isa Tensor && !(argument isa Tensor) && !keeps ? on_host(result) : result)
    end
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
the parameters' names for a model, and `nothing` for the rest. `f` gets floating arrays and numbers as tensors.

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
