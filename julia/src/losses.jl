# Losses, under Flux's names. Each takes `reduction = :mean`, `:sum` or `:none`, or a function `agg` of all the terms. Given only
# arrays, they give numbers.

"`terms(options)` computes the loss with the library's keywords."
@inline function aggregate(terms, options, prediction::Data, target::Data)
    if haskey(options, :agg)
        haskey(options, :reduction) && refuse(:argument, "a loss takes agg or reduction, not both")
        each = terms((; Base.structdiff(values(options), NamedTuple{(:agg,)})..., reduction = :none))
        return options[:agg](like_first(each, prediction, target))
    end
    loss = terms(values(options))::Tensor
    first_held(prediction, target) === nothing || return like_inputs(loss, prediction, target)
    haskey(options, :reduction) && ndims(loss) > 0 && return take_array(loss)
    return like_inputs(loss, Val(0), prediction)[]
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
        return aggregate(options, prediction, target) do settings
            call($op, as_tensor(prediction, place), like_prediction(prediction, target); settings...)
        end
    end
end

"""
    binarycrossentropy(probabilities, target; eps, reduction = :mean)

As in Flux, `eps` is added before each logarithm, and is by default that of the probabilities' type.
"""
function binarycrossentropy(prediction::Data, target::Data; options...)
    return aggregate(settings -> binary_terms(prediction, target; settings...), options, prediction, target)
end

function binary_terms(prediction::Data, target::Data; eps::Union{Real,Nothing} = nothing, reduction = :mean)
    require_same_size(binarycrossentropy, prediction, target)
    p = as_tensor(prediction, device_among(Any[prediction, target]))
    eltype(p) === BFloat16 && (p = cast(Float32, p))
    y = like_prediction(p, target)
    nograd(() -> call("binary_cross_entropy", p, y; reduction)) # for its checks, which refuse logits
    shift = something(eps, Base.eps(eltype(p)))
    each = -call("xlogy", y, p .+ shift) - call("xlogy", 1 .- y, 1 .- p .+ shift)
    return Symbol(reduction) === :mean ? mean(each) : Symbol(reduction) === :sum ? sum(each) : each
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
    is_row = ndims(target) == ndims(logits) && eltype(target) <: Union{Signed,Unsigned} && size(target, dims) == 1 != size(logits, dims)
    labels = is_row ? dropdims(target; dims) : target
    wanted = ndims(labels) == ndims(logits) ? move_classes(like_prediction(logits, target), Int(dims)) : from_zero(labels, place)
    labels isa Array{<:Integer} && ndims(labels) < ndims(logits) && require_labels(labels, size(logits, dims), ignore)
    ignore_index = ignore === nothing ? typemin(Int64) : ignore - 1
    return aggregate(options, logits, target) do settings
        loss = call("cross_entropy", scores, wanted, weight; ignore_index, settings...)
        haskey(options, :agg) ? call("unsqueeze", loss; dim = ndims(logits) - dims) : loss # Flux keeps the dimension
    end
end

function require_labels(labels::Array{<:Integer}, classes::Integer, ignore)
    for label in labels
        1 <= label <= classes || label == ignore ||
            refuse(:index, "logitcrossentropy: the label ", label, " is not between 1 and ", classes,
                   label == 0 ? ". Labels count from 1: add 1, or use onehotbatch" : "")
    end
end
