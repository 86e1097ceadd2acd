"Lets Zygote and Flux differentiate through Briki's functions on plain arrays."
module BrikiChainRulesCoreExt

using Briki
using ChainRulesCore: ChainRulesCore, AbstractThunk, AbstractZero, NoTangent, ZeroTangent, unthunk

const Differentiable = Union{Briki.Activation, typeof(Briki.attention),
                             map(typeof, (conv, conv_transpose, maxpool, meanpool, batchnorm, instancenorm, groupnorm, layernorm,
                                          softmax, logsoftmax, batched_mul, logitcrossentropy, logitbinarycrossentropy,
                                          binarycrossentropy, mse, mae, huber_loss))...}

"A thunk may give another."
forced(tangent) = tangent isa AbstractThunk ? forced(unthunk(tangent)) : tangent

function ChainRulesCore.rrule(f::Differentiable, x::AbstractArray, arguments...; options...)
    y, back = Briki.pullback(f, x, arguments...; options...)
    function briki_pullback(tangent)
        dy = forced(tangent)
        grads = dy isa AbstractZero ? map(_ -> ZeroTangent(), (x, arguments...)) : back(dy)
        return (NoTangent(), map(each -> something(each, NoTangent()), grads)...)
    end
    return y, briki_pullback
end

function ChainRulesCore.rrule(::typeof(Broadcast.broadcasted), f::Briki.Activation, x::AbstractArray, values::Real...)
    y, back = ChainRulesCore.rrule(f, x, values...)
    return y, dy -> (NoTangent(), back(dy)...)
end

end
