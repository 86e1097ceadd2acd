"Head by head and sample by sample."
function plain_attention(q, k, v, bias, mask, nheads)
    y, weights = zeros(size(v, 1), size(q)[2:3]...), zeros(size(k, 2), size(q, 2), nheads, size(q, 3))
    head(x, h, b) = view(x, (h - 1) * size(x, 1) ÷ nheads + 1:h * size(x, 1) ÷ nheads, :, b)
    for h in 1:nheads, b in axes(q, 3)
        powers = mask .* exp.(head(k, h, b)' * head(q, h, b) ./ sqrt(size(q, 1) / nheads) .+ bias[:, :, h])
        weights[:, :, h, b] = powers ./ sum(powers; dims = 1)
        head(y, h, b) .= head(v, h, b) * weights[:, :, h, b]
    end
    return y, weights
end

@case "attention follows NNlib's conventions" begin
    q, k, v, bias, mask = randn(6, 4, 3), randn(6, 5, 3), randn(4, 5, 3), randn(5, 4, 2), triu(ones(Bool, 5, 4))
    y, weights = plain_attention(q, k, v, bias, mask, 2)
    found = Briki.dot_product_attention(on(q), on(k), on(v), on(bias); mask, nheads = 2)
    @test same(found[1]::Tensor, y) && same(found[2]::Tensor, weights)
    @test same(Briki.attention(q, k, v, bias; causal = true, nheads = 2)::Array, y)
    @test same(Briki.attention(on(q[:, :, 2]), k[:, :, 2], v[:, :, 2], bias; mask, nheads = 2), y[:, :, 2])
    @test same(Briki.dot_product_attention(q, k, v, bias; mask, nheads = 2, fdrop = w -> 2w)[1]::Array, 2y)
    @test same(Briki.attention(on(q), k[1:3, :, :], v; nheads = 2, kv_heads = 1), Briki.attention(q, k[[1:3; 1:3], :, :], [v; v]; nheads = 2))
    slope = gradient(q -> sum(abs2, Briki.attention(q, k, v, bias; mask, nheads = 2)), on(q))[1]
    @test same(slope, finite_differences(q -> sum(abs2, plain_attention(q, k, v, bias, mask, 2)[1]), q); rtol = 1e-6)
    @test refuses(() -> Briki.attention(q, k, v; nheads = 4), :shape, "4 heads")
end

@case "a multi-head layer projects, attends and projects again" begin
    layer = f64(MultiHeadAttention((3, 5, 2) => (6, 4) => 7; nheads = 2, bias = true, dropout_prob = 0.5, device = DEVICE))
    q, k, v, bias, mask = randn(3, 4, 3), randn(5, 5, 3), randn(2, 5, 3), randn(5, 4, 2), triu(ones(Bool, 5, 4))
    dense(part, x) = reshape(Array(part.weight)' * reshape(x, size(x, 1), :) .+ Array(part.bias), :, size(x)[2:3]...)
    y, weights = plain_attention(dense(layer.q_proj, q), dense(layer.k_proj, k), dense(layer.v_proj, v), bias, mask, 2)
    testmode!(layer)
    found = layer(q, k, v, bias; mask)
    @test same(found[1], dense(layer.out_proj, y)) && same(found[2], weights)
    @test length(parameters(layer)) == 8 && repr(layer) == "MultiHeadAttention((3, 5, 2) => ((6, 4) => 7); nheads = 2)"
    trainmode!(layer)
    @test any(iszero, Array(layer(q, k, v)[2]))
    @test refuses(() -> MultiHeadAttention(6; nheads = 4), :argument, "nheads = 4")
end

@case "a compiled call fuses attention that is spelled out" begin
    q, k, v = on(randn(4, 3, 2)), on(randn(4, 5, 2)), on(randn(6, 5, 2))
    attend(q, k, v) = batched_mul(v, softmax(batched_mul(permutedims(k, (2, 1, 3)), q) ./ 2))
    slope(q, k, v) = gradient(q -> sum(abs2, attend(q, k, v)), q)[1]
    for f in (attend, slope)
        compiled = compile(f)
        @test all(same(compiled(q, k, v), Array(f(q, k, v))) for _ in 1:4)
        @test occursin(f === slope ? "attention grad [" : "attention [", string(Briki.explain(compiled)))
    end
end
