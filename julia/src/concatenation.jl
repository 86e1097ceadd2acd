# Joining tensors with each other, and with arrays and numbers, as in `[a b; c d]`.

const Block = Union{Data,Real}

"A number takes the type that it would have in arithmetic with the tensors."
function as_blocks(parts::Vector{Any})
    like = parts[findfirst(part -> part isa Tensor, parts)]::Tensor
    as_block(value::Real) = promoting("mul", Any[ones(device(like), eltype(like), ()), value])
    as_block(value::Data) = as_tensor(value, device(like))
    return Tensor[as_block(part) for part in parts]
end

function concatenate(blocks::Vector{Tensor}, dim)
    dim isa Integer || refuse(:unsupported, "tensors are joined along one dimension, not along ", dim)
    rank = max(dim, maximum(ndims, blocks))
    tensors = Any[with_rank(block, rank) for block in blocks]
    return call("cat", tensors...; dim = axis(tensors[1], dim))
end

function concatenate_rows(lengths::Tuple, blocks::Vector{Tensor})
    sum(lengths) == length(blocks) || refuse(:argument, "rows of ", lengths, " blocks cannot hold ", length(blocks))
    return concatenate(Tensor[concatenate(splice!(blocks, 1:count), 2) for count in lengths], 1)
end

"Has Base's `arrange` lay out the positions of the elements, and gathers them from there."
function arrange_like_arrays(arrange, blocks::Vector{Tensor})
    ends = cumsum(length.(blocks))
    positions = arrange((reshape(collect(stop-length(block)+1:stop), size(block)) for (block, stop) in zip(blocks, ends))...)
    return reshape(concatenate(vec.(blocks), 1)[vec(positions)], size(positions))
end

# A method must name a tensor, or it would take over calls that have only arrays.
const MOST_BLOCKS_BEFORE_A_TENSOR = 3

for count in 0:MOST_BLOCKS_BEFORE_A_TENSOR
    names = [Symbol(:before, i) for i in 1:count]
    arguments = [(:($name::Union{AbstractArray,Real}) for name in names)..., :(tensor::Tensor), :(rest::Block...)]
    blocks = :(as_blocks(Any[$(names...), tensor, rest...]))
    @eval begin
        Base.cat($(arguments...); dims) = concatenate($blocks, dims isa Val ? typeof(dims).parameters[1] : dims)
        Base.vcat($(arguments...)) = concatenate($blocks, 1)
        Base.hcat($(arguments...)) = concatenate($blocks, 2)
        Base.hvcat(lengths::Tuple{Vararg{Int}}, $(arguments...)) = concatenate_rows(lengths, $blocks)
        Base.hvncat(dim::Int, $(arguments...)) = concatenate($blocks, dim)
        Base.hvncat(layout::Tuple, by_rows::Bool, $(arguments...)) = arrange_like_arrays((each...) -> hvncat(layout, by_rows, each...), $blocks)
    end
end

# Every other concatenation in Base asks this first, and would then take the whole tensor for one element.
function Base.eltypeof(::Tensor)
    refuse(:unsupported, "a tensor can be joined only with tensors, arrays and real numbers, and one of the first ",
           MOST_BLOCKS_BEFORE_A_TENSOR + 1, " parts must be a tensor. Write [a, b] for a vector of tensors")
end

function Base.stack(parts::Union{AbstractVector{Tensor},Tuple{Tensor,Vararg{Tensor}}}; dims = :)
    isempty(parts) && refuse(:argument, "there are no tensors to stack")
    return call("stack", parts...; dim = dims isa Colon ? 0 : axis(first(parts), dims, ndims(first(parts)) + 1))
end
