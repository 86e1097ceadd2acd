"""
    custom_gradient(f, rule)

A function of tensors that computes `f`, and whose gradient is `rule(dy, y, inputs...)`. The rule gives one gradient, or a
tuple with a gradient or `nothing` for each input. If `f` gives a tuple of tensors, `dy` and `y` are tuples.
"""
custom_gradient(f, rule) = CustomGradient(f, rule)

struct CustomGradient <: Function
    f::Any
    rule::Any
end

struct CustomCall
    rule::Any
    input_count::Int
    result_count::Int
    gives_tuple::Bool
    deferral::Union{Deferral,Nothing}
end

function apply_rule(noted::CustomCall, saved::Ptr{Pointer}, output_grads::Ptr{Pointer})
    prepare_rule(noted.deferral)
    held = [adopt(retain(unsafe_load(saved, i))) for i in 1:noted.input_count+noted.result_count]
    inputs, results = held[1:noted.input_count], held[noted.input_count+1:end]
    dy = [@something(adopt_or_nothing(retain(unsafe_load(output_grads, i))), zero(y)) for (i, y) in enumerate(results)]
    value = noted.gives_tuple ? noted.rule(Tuple(dy), Tuple(results), inputs...) : noted.rule(dy[1], results[1], inputs...)
    grads = value isa Tuple ? value : (value,)
    grads isa NTuple{length(inputs),Union{Tensor,Nothing}} ||
        refuse(:autograd, "a gradient rule must give a tensor or nothing for each of its ", length(inputs), " inputs, not a ", typeof(value))
    return Handles(Any[grads...])
end

function run_rule(user::Pointer, ::Pointer, saved::Ptr{Pointer}, output_grads::Ptr{Pointer}, input_grads::Ptr{Pointer})
    try
        grads = apply_rule(entrusted(user)::CustomCall, saved, output_grads)
        GC.@preserve grads for (i, found) in enumerate(grads.pointers)
            unsafe_store!(input_grads, retain(found), i)
        end
        return C_NULL
    catch exception # thrown again once the library has unwound
        return callback_error(exception)
    end
end

function (custom::CustomGradient)(given::Data...)
    place = device_among(Any[given...])
    inputs = Tensor[as_tensor(each, place) for each in given]
    value = nograd(() -> custom.f(inputs...))
    value isa Union{Tensor,Tuple{Vararg{Tensor}}} || refuse(:type, "a custom gradient's function must give tensors, not a ", typeof(value))
    results = value isa Tuple ? Tensor[value...] : [value]
    saved, outputs = [inputs; results], fill(C_NULL, length(results))
    rule = @cfunction(run_rule, Pointer, (Pointer, Pointer, Ptr{Pointer}, Ptr{Pointer}, Ptr{Pointer}))
    entrust(CustomCall(custom.rule, length(inputs), length(results), value isa Tuple, context().deferral)) do destructor, user
        @checked bk_custom_gradient(context(), Handles(inputs), length(inputs)::Int32, Handles(saved), length(saved)::Int32,
                                    Handles(results), length(results)::Int32, rule, destructor, user, outputs)
    end
    return value isa Tuple ? Tuple(adopt.(outputs)) : adopt(outputs[1])
end
