# Indexing as in Julia, except that one element is a 0-dimensional tensor, which keeps its gradient. `tensor[]` is a number.

Base.firstindex(::Tensor, dim::Integer = 1) = 1
Base.lastindex(tensor::Tensor) = length(tensor)
Base.lastindex(tensor::Tensor, dim::Integer) = size(tensor, dim)

"Positions or labels that count from 1, as the library's that count from 0. Being an op, the shift is part of a plan."
function from_zero(indices::Data, place::Device)
    eltype(indices) <: Integer && eltype(indices) !== Bool || refuse(:type, "expected integers, not a ", summary(indices))
    return consuming(wide -> call("sub", wide, 1), cast(Int64, as_tensor(indices, place)))
end

is_run(index) = index isa Union{Integer,Colon} || (index isa AbstractRange{<:Integer} && step(index) > 0)

function is_within(@nospecialize(index), extent::Integer)
    is_exporting() && index isa AbstractRange && is_run(index) && return lies_within(index, extent)
    index isa Integer && return 1 <= index <= extent
    return checkindex(Bool, Base.OneTo(extent), index)
end

"Gives the tensor that the indices address, which is flat for a single one, and the indices with masks as positions."
function resolve_indices(tensor::Tensor, @nospecialize(indices::Tuple), reshaping::String)
    given = Any[]
    for index in indices
        index isa CartesianIndex ? append!(given, Tuple(index)) : push!(given, index)
    end
    whole = length(given) == 1 && ndims(tensor) != 1 ? call(reshaping, tensor; shape = length(tensor)) : tensor
    whole = with_rank(whole, length(given))
    for dim in 1:ndims(whole)
        dim <= length(given) || (size(whole, dim) == 1 ? push!(given, 1) : throw(BoundsError(tensor, indices)))
        index = given[dim]
        if index isa Data && eltype(index) === Bool
            fits = size(index) == (size(whole, dim),) || (length(indices) == 1 && size(index) == size(tensor))
            fits || throw(BoundsError(tensor, indices))
            given[dim] = findall(vec(index))
        elseif !(index isa Union{Signed,Unsigned,Colon} || (index isa Data && ndims(index) == 1))
            refuse(:argument, "an index is an integer, a colon, a vector or a mask, not a ", summary(index))
        elseif !(index isa Tensor || is_within(index, size(whole, dim)))
            throw(BoundsError(tensor, indices))
        end
    end
    return whole, given
end

"A view by the integers and ranges, and the other indices with their axes in it."
function narrow(tensor::Tensor, indices::Vector{Any})
    rank, lists = ndims(tensor), Tuple{Int,Any}[]
    for (dim, index) in enumerate(indices)
        if index isa Integer
            tensor = call("select", tensor; dim = rank - dim, index = index - 1)
        elseif !is_run(index)
            push!(lists, (rank - dim - count(later -> later isa Integer, indices[dim+1:end]), index))
        elseif !(index isa Colon)
            start, stop = max(first(index), 1) - 1, max(last(index), 0) # an empty range may lie anywhere
            tensor = call("slice", tensor; dim = rank - dim, start, stop, step = step(index))
        end
    end
    return tensor, lists
end

Base.getindex(tensor::Tensor) = only(tensor)
function Base.getindex(tensor::Tensor, @nospecialize indices...)
    part, lists = narrow(resolve_indices(tensor, indices, "reshape")...)
    for (dim, list) in lists
        part = call("index_select", part, from_zero(list, device(tensor)); dim)
    end
    return isempty(lists) ? copy(part) : part
end

function Base.view(tensor::Tensor, @nospecialize indices...)
    part, lists = narrow(resolve_indices(tensor, indices, "view")...)
    isempty(lists) || refuse(:unsupported, "a view of a tensor takes integers, colons and rising ranges")
    return part
end
Base.maybeview(tensor::Tensor, indices...) = all(is_run, indices) ? view(tensor, indices...) : tensor[indices...]
Base.dotview(tensor::Tensor, indices...) = setting(() -> view(tensor, indices...), tensor)
Base.selectdim(tensor::Tensor, dim::Integer, index) = view(tensor, ntuple(d -> d == dim ? index : (:), max(dim, ndims(tensor)))...)

"Views, one for each position along `dims`."
function Base.eachslice(tensor::Tensor; dims::Integer, drop::Bool = true)
    return Tensor[selectdim(tensor, dims, drop ? i : i:i) for i in 1:size(tensor, dims)]
end
Base.eachrow(tensor::Tensor) = eachslice(with_rank(tensor, 2); dims = 1)
Base.eachcol(tensor::Tensor) = eachslice(tensor; dims = 2)

Base.setindex!(tensor::Tensor, value, @nospecialize indices...) = setting(() -> store_at!(tensor, value, indices), tensor)

function store_at!(tensor::Tensor, @nospecialize(value), @nospecialize indices::Tuple)
    part, lists = narrow(resolve_indices(tensor, indices, "view")...)
    length(lists) <= 1 || refuse(:unsupported, "assignment to a tensor takes at most one vector or mask")
    isempty(lists) && (value isa Real ? fill!(part, value) : copyto!(part, value))
    for (dim, list) in lists
        call!("index_copy", part, from_zero(list, device(tensor)), value; dim)
    end
    return tensor
end
