# Reductions. Over all dimensions they give a 0-dimensional tensor; over `dims` they keep those with size 1.

function reduction(op::String, tensor::Tensor, dims; settings...)
    op in ("mean", "var", "std") && !is_inexact(tensor) && return reduction(op, cast(Float64, tensor), dims; settings...)
    dims isa Colon && return call(op, tensor; settings...)
    dim = axes_of(tensor, filter!(<=(ndims(tensor)), unique!(Int[dims...])))
    isempty(dim) && return call(op, call("unsqueeze", tensor; dim = 0); dim = 0, settings...)
    return call(op, tensor; dim, keepdim = true, settings...)
end

function reduction_from(init, combine, op::String, tensor::Tensor, dims)
    init === nothing && return reduction(op, tensor, dims)
    # An empty tensor has no extreme, and its sum gives the size alone.
    return isempty(tensor) ? reduction("sum", tensor, dims) .+ init : combine.(reduction(op, tensor, dims), init)
end

for (f, op, combine) in ((:sum, "sum", +), (:prod, "prod", *), (:maximum, "amax", max), (:minimum, "amin", min), (:count, "count_nonzero", +))
    @eval Base.$f(tensor::Tensor; dims = :, init = nothing) = reduction_from(init, $combine, $op, tensor, dims)
end
mean(tensor::Tensor; dims = :) = reduction("mean", tensor, dims)
for f in (:(Base.sum), :(Base.prod), :(Base.maximum), :(Base.minimum), :(Base.count), :mean)
    @eval $f(g, tensor::Tensor; options...) = consuming(mapped -> $f(mapped; options...), g.(tensor))
end

# Over all dimensions these are for branching on, so they give a Bool.
for f in (:any, :all)
    @eval begin
        Base.$f(tensor::Tensor; dims = :) = (result = reduction($(String(f)), tensor, dims); dims isa Colon ? only(result) : result)
        Base.$f(g, tensor::Tensor; dims = :) = $f(g.(tensor); dims)
    end
end

var(tensor::Tensor; dims = :, corrected::Bool = true) = reduction("var", tensor, dims; correction = Int(corrected))
std(tensor::Tensor; dims = :, corrected::Bool = true) = reduction("std", tensor, dims; correction = Int(corrected))
logsumexp(tensor::Tensor; dims = :) = reduction("logsumexp", tensor, dims)

from_one(positions::Tensor) = consuming(found -> call("add", found, 1), positions)

# Linear indices, or positions along `dims`: a tensor cannot hold a CartesianIndex.
Base.argmax(tensor::Tensor; dims = :) = from_one(reduction("argmax", tensor, dims))
Base.argmin(tensor::Tensor; dims = :) = from_one(reduction("argmin", tensor, dims))

Base.findmax(tensor::Tensor; dims = :) = maximum(tensor; dims), argmax(tensor; dims)
Base.findmin(tensor::Tensor; dims = :) = minimum(tensor; dims), argmin(tensor; dims)
Base.extrema(tensor::Tensor) = minimum(tensor), maximum(tensor)

function only_axis(f, tensor::Tensor, dims)
    dims === nothing && ndims(tensor) != 1 && refuse(:argument, f, " of a ", summary(tensor), " needs dims")
    return axis(tensor, something(dims, 1))
end

Base.cumsum(tensor::Tensor; dims = nothing) = call("cumsum", tensor; dim = only_axis(cumsum, tensor, dims))
Base.cumprod(tensor::Tensor; dims = nothing) = call("cumprod", tensor; dim = only_axis(cumprod, tensor, dims))
Base.sort(tensor::Tensor; dims = nothing, rev = false) = call("sort", tensor; dim = only_axis(sort, tensor, dims), descending = rev)
function Base.sortperm(tensor::Tensor; rev = false)
    ndims(tensor) == 1 || refuse(:shape, "sortperm takes a vector, not a ", summary(tensor))
    return from_one(call("argsort", tensor; descending = rev))
end
