"""
    MultiHeadAttention(dims; nheads = 8, bias = false, dropout_prob = 0)

Flux's layer. `dims` is one width, or `(q_in, k_in, v_in) => (qk, v) => out`, where one number may stand for a tuple.
`layer(q, k = q, v = k, bias = nothing; mask = nothing)` takes (features, tokens, batch), and gives the result and the
weights as [`dot_product_attention`](@ref) does. A compiled call computes no weights that nothing reads.
"""
struct MultiHeadAttention
    nheads::Int
    q_proj::Dense
    k_proj::Dense
    v_proj::Dense
    attn_drop::Any
    out_proj::Dense
end

MultiHeadAttention(width::Integer; options...) = MultiHeadAttention(width => width => width; options...)

function MultiHeadAttention(dims::Pair{<:Any,<:Pair{<:Any,<:Integer}}; nheads::Integer = 8, bias::Bool = false,
                            dropout_prob::Real = 0, options...)
    widths(given, count) = given isa Integer ? ntuple(Returns(given), count) :
                           given isa NTuple{count,Integer} ? given : refuse(:argument, given, " must be one width or ", count)
    (q_in, k_in, v_in), (qk, v), out = widths(dims[1], 3), widths(dims[2][1], 2), dims[2][2]
    nheads >= 1 && qk % nheads == v % nheads == 0 ||
        refuse(:argument, "the widths ", qk, " and ", v, " must be divisible by nheads = ", nheads)
    dense(sizes) = Dense(sizes; bias, options...)
    return MultiHeadAttention(nheads, dense(q_in => qk), dense(k_in => qk), dense(v_in => v),
                              iszero(dropout_prob) ? identity : Dropout(dropout_prob), dense(v => out))
end

function (layer::MultiHeadAttention)(q::Data, k::Data = q, v::Data = k, bias = nothing; mask = nothing)
    y, weights = dot_product_attention(layer.q_proj(q), layer.k_proj(k), layer.v_proj(v), bias; mask, layer.nheads,
                                       fdrop = layer.attn_drop)
    return layer.out_proj(y), weights
end

function Base.show(io::IO, layer::MultiHeadAttention)
    (q_in, qk), (v_in, v) = size(layer.q_proj.weight), size(layer.v_proj.weight)
    dims = (q_in, size(layer.k_proj.weight, 1), v_in) => (qk, v) => size(layer.out_proj.weight, 2)
    print(io, "MultiHeadAttention(", dims, "; nheads = ", layer.nheads, ")")
end
