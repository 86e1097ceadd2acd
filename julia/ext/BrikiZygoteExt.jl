"Lets Zygote differentiate an accelerated model."
module BrikiZygoteExt

import Briki, Zygote
using Briki: Accelerated, Engine, Run
using Zygote: AContext, ChainRulesCore

unpack(tangent) = Zygote.wrap_chainrules_output(tangent)
unpack(thunk::ChainRulesCore.AbstractThunk) = unpack(ChainRulesCore.unthunk(thunk)) # which may give another, as in Lux's `Recurrence`

# Zygote sums the gradients of mutable values, and those of implicit parameters, in its context. An immutable holder gets a copy of
# the sum so far, which would count a first call again with the second. So there the gradient is given as it is.
function finish(context::AContext, original, grad, is_enclosed::Bool)
    original isa Number && return grad
    if original isa AbstractArray
        projected = original isa Array ? grad : ChainRulesCore.ProjectTo(original)(grad)
        Zygote.accum_param(context, original, projected)
        return projected
    end
    original isa Dict || (ismutable(original) && !is_enclosed) || return grad
    total = Zygote.grad_mut(context, original)
    original isa Dict ? mergewith!(Zygote.accum, total, grad) : (total[] = Zygote.accum(total[], grad))
    return total
end

unaccelerated(::Engine, model, inputs, options) = model(inputs...; options...)

function Zygote._pullback(context::AContext, ::typeof(Briki.run_model), engine::Engine, model, inputs::Tuple, options::NamedTuple)
    # A gradient of this gradient is left to the framework.
    Zygote.isderiving() && return Zygote._pullback(context, unaccelerated, engine, model, inputs, options)
    return run_with_pullback(context, engine, model, inputs, options)
end

# By hand, as Zygote would otherwise compile the passing of keywords for each model.
function Zygote._pullback(context::AContext, fast::Accelerated, inputs...)
    value, back = Zygote._pullback(context, Briki.run_model, Briki.engine_of(fast), Briki.unwrapped(fast), inputs, (;))
    return value, tangent -> spread(back(tangent), inputs)
end

spread(::Nothing, inputs::Tuple) = nothing
spread(grads::Tuple, inputs::Tuple) = (grads[3], (grads[4] === nothing ? map(_ -> nothing, inputs) : grads[4])...)

function run_with_pullback(context::AContext, engine::Engine, @nospecialize(model), @nospecialize(inputs), @nospecialize options)
    outcome = Briki.attempt(engine, model, inputs, options, Briki.rule_functions(Zygote))
    outcome isa Run && return outcome.results.copy, Pullback(context, outcome, engine.is_part)
    value, back = Zygote._pullback(context, Briki.run_in_parts, engine, model, inputs, options)
    Briki.accept!(engine, outcome)
    return value, back
end

struct Pullback
    context::AContext
    run::Run
    is_part::Bool
end

function (back::Pullback)(@nospecialize tangent)
    in_context(original, grad, is_enclosed) = finish(back.context, original, grad, is_enclosed || back.is_part)
    return (nothing, nothing, Briki.pull_back(back.run, tangent; unpack, finish = in_context)...)
end

# A wrapper's gradient has the structure of the model in it.
Zygote.@adjoint Briki.unwrapped(fast::Accelerated) = Briki.unwrapped(fast), grad -> (grad,)
Zygote.@adjoint Briki.with_engine(model, engine::Engine) = Briki.with_engine(model, engine), grad -> (grad, nothing)
Zygote.@adjoint Briki.with_accelerated_parts(engine::Engine, model) = Briki.with_accelerated_parts(engine, model), grad -> (nothing, grad)
Zygote.z2d(grad::NamedTuple, fast::Accelerated) = Zygote.z2d(grad, Briki.unwrapped(fast))
Zygote.z2d(grad::NamedTuple{names,<:Tuple{Vararg{Union{Number,Nothing}}}}, fast::Accelerated) where {names} =
    Zygote.z2d(grad, Briki.unwrapped(fast))

ChainRulesCore.@non_differentiable Briki.engine_of(::Any)
ChainRulesCore.@non_differentiable Briki.chain_runs(::Engine, ::Int)

end
