# Losses, under Flux's names. Each takes `reduction = :mean`, `:sum` or `:none`. Given only arrays, they give numbers.

function loss_like_inputs(loss::Tensor, inputs...)
    result = like_inputs(loss, inputs...)
    return result isa Array && ndims(result) == 0 ? result[] : result
end

"The target in the type of the prediction."
function like_prediction(prediction::Data, target::Data)
    tensor = as_tensor(target, device_among(Any[prediction, target]))
    return eltype(tensor) === eltype(prediction) || (target isa Tensor && is_floating(target)) ? tensor : cast(eltype(prediction), tensor)
end

for (f, op) in ((:mse, "mse_loss"), (:mae, "l1_loss"), (:huber_loss, "huber_loss"),
                (:logitbinarycrossentropy, "binary_cross_entropy_with_logits"))
    @eval function $f(prediction::Data, target::Data; options...)
        require_same_size($f, prediction, target)
        place = device_among(Any[prediction, target])
        loss = call($op, as_tensor(prediction, place), like_prediction(prediction, target); options...)
        return loss_like_inputs(loss, prediction, target)
    end
end

"""
    binarycrossentropy(probabilities, target; eps, reduction = :mean)

As in Flux, `eps` is added before each logarithm, and is by default that of the probabilities' type.
"""
function binarycrossentropy(prediction::Data, target::Data; eps::Union{Real,Nothing} = nothing, reduction = :mean)
    require_same_size(binarycrossentropy, prediction, target)
    p = as_tensor(prediction, device_among(Any[prediction, target]))
    eltype(p) === BFloat16 && (p = cast(Float32, p))
    y = like_prediction(p, target)
    nograd(() -> call("binary_cross_entropy", p, y; reduction)) # for its checks, which refuse logits
    shift = something(eps, Base.eps(eltype(p)))
    each = -call("xlogy", y, p .+ shift) - call("xlogy", 1 .- y, 1 .- p .+ shift)
    loss = Symbol(reduction) === :mean ? mean(each) : Symbol(reduction) === :sum ? sum(each) : each
    return loss_like_inputs(loss, prediction, target)
end

"The library has the classes in the last dimension but one."
function move_classes(tensor::Tensor, dim::Int)
    axis(tensor, dim) == min(1, ndims(tensor) - 1) && return tensor
    return permutedims(tensor, insert!(deleteat!(collect(1:ndims(tensor)), dim), ndims(tensor) - 1, dim))
end

"""
    logitcrossentropy(logits, target; dims = 1, weight, ignore, label_smoothing = 0, reduction = :mean)

The classes lie along `dims`. `target` holds labels from 1, or has the size of `logits` and holds probabilities or one-hot
values. `weight` has one value for each class, and samples with the label `ignore` do not count.
"""
function logitcrossentropy(logits::Data, target::Data; dims::Integer = 1, weight = nothing, ignore = nothing, options...)
    place = device_among(Any[logits, target])
    scores = move_classes(as_tensor(logits, place), Int(dims))
    wanted = ndims(target) == ndims(logits) ? move_classes(like_prediction(logits, target), Int(dims)) : from_zero(target, place)
    ignore_index = ignore === nothing ? typemin(Int64) : ignore - 1
    return loss_like_inputs(call("cross_entropy", scores, wanted, weight; ignore_index, options...), logits, target)
end
