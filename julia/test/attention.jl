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
