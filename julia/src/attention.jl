# Attention, in NNlib's layout: (features, tokens, batch...), with the heads side by side along the features.

"(features of a head, tokens, heads, batch...), as a view."
function split_heads(x::Data, nheads::Integer)
    ndims(x) >= 2 && nheads >= 1 && size(x, 1) % nheads == 0 ||
        refuse(:shape, "attention takes (features, tokens, batch...) whose features split into ", nheads, " heads, not the size ", size(x))
    return swap_heads(reshape(x, size(x, 1) ÷ nheads, nheads, size(x)[2:end]...))
end

swap_heads(x::Data) = call("transpose", x; dim0 = ndims(x) - 3, dim1 = ndims(x) - 2)

"The arrays among `inputs` as tensors, on the device of the first tensor."
function on_one_device(inputs...)
    place = device_among(Any[inputs...])
    return map(input -> input isa AbstractArray ? as_tensor(input, place) : input, inputs)
end

"The bias and the mask as one input of the op."
attention_mask(bias, mask) = bias === nothing ? mask : mask === nothing ? bias : call("where", mask, bias, -Inf)

"""
    attention(q, k, v, bias = nothing; mask = nothing, nheads = 1, kv_heads = nheads, causal = false, dropout = 0, scale = nothing)

The first result of `dot_product_attention`, in memory that grows only linearly with the tokens. `k` and `v` may have fewer
heads than `q`. With `causal`, a query sees no later key. `scale` is by default one over the root of a head's features.
"""
function attention(q::Data, k::Data, v::Data, bias = nothing; mask = nothing, nheads::Integer = 1, kv_heads::Integer = nheads,
                   causal::Bool = false, dropout::Real = 0, scale = nothing)
    queries, keys, values, added, kept = on_one_device(q, k, v, bias, mask)
    heads = call("attention", split_heads(queries, nheads), split_heads(keys, kv_heads), split_heads(values, kv_heads), attention_mask(added, kept);
                 is_causal = causal, dropout_p = dropout, scale, enable_gqa = true, strict_rows = true)
    y = reshape(swap_heads(heads), size(heads, 1) * nheads, size(heads, 2), size(heads)[4:end]...)
    return like_inputs(y, q, k, v, bias, mask)
end

"""
    dot_product_attention(q, k, v, bias = nothing; mask = nothing, nheads = 1, fdrop = identity)

NNlib's function: gives the result, and the weights of size (keys, queries, heads, batch...). `bias` is added to the scores,
and keys count only where `mask` is true. Where the weights are not needed, `Briki.attention` spares their memory.
"""
function dot_product_attention(q::Data, k::Data, v::Data, bias = nothing; mask = nothing, nheads::Integer = 1, fdrop = identity)
    size(q)[3:end] == size(k)[3:end] == size(v)[3:end] ||
        refuse(:shape, "the batch dimensions of ", size(q), ", ", size(k), " and ", size(v), " differ")
    queries, keys, values = map(x -> split_heads(x, nheads), on_one_device(q, k, v, bias, mask)[1:3])
    scores = call("mul", call("matmul", queries, call("transpose", keys; dim0 = -2, dim1 = -1)), 1 / sqrt(size(queries, 1)))
    scores = bias === nothing ? scores : call("add", scores, bias)
    weights = call("softmax", mask === nothing ? scores : call("where", mask, scores, -Inf))
    fdrop === identity && return attention(q, k, v, bias; mask, nheads), like_inputs(weights, q, k, v, bias, mask)
    weights = fdrop(like_inputs(weights, q, k, v, bias, mask))
    heads = call("matmul", weights, values)
    return like_inputs(reshape(swap_heads(heads), size(v, 1), size(q)[2:end]...), weights), weights
end
