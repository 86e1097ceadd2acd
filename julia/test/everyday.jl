# Lines that a user of Flux writes without thinking.

@case "metrics, and scalar tensors as numbers" begin
    a = [1.0 5 3; 4 2 6]
    t, loss = on(a), sum(on(a)) / 8
    @test only(Briki.mean(onecold(t) .== [2, 1, 1])) ≈ 2 / 3 && onecold(t, 0:1) == [1, 0, 1] && onecold([1.0, 3, 2]) === 2
    @test push!(Float32[], loss) == [2.625] && round(loss; digits = 1) == 2.6 && floor(Int, loss) === 2 && !isnan(loss) && !iszero(loss)
    @test only.(findmax(t)) == (6, 6) && Array.(findmin(t; dims = 1)) == ([1 2 3], [1 2 1]) && only(sum(t; init = 4)) == 25
    @test only(maximum(t[1:0, :]; init = -Inf)) == -Inf && same(repeat(t; inner = (2, 1), outer = (1, 2)), repeat(a; inner = (2, 1), outer = (1, 2)))
    @test all(same.(eachslice(t; dims = 2), eachcol(a))) && same(stack(eachrow(t)), a')
    z = [0, -1e-9, 0.3, -7, 150, -1e200]
    @test same(asinh.(on(z)), asinh.(z)) && same(gradient(x -> sum(asinh.(x)), z)[1], 1 ./ hypot.(1, z)) && same(acosh.(t), acosh.(a))
end

@case "init, setting weights, and an optimizer without a model" begin
    layer = Dense(3 => 2; init = (size...) -> reshape(1:6, size))
    @test Array(layer([1.0f0, 0, 0])) == [1, 2] && Array(Conv((2, 1), 3 => 1; init = ones).weight) == ones(2, 1, 3, 1)
    layer.weight .= 0
    layer.weight[1, :] .= 2
    layer.bias[2] = 1
    @test Array(layer([1.0f0, 0, 0])) == [2, 3] && length(parameters(layer)) == 2
    optimizer = SGD(0.5)
    @test refuses(() -> step!(optimizer), :argument, "has no model") && refuses(() -> Dense(3 => 2; init = (_...) -> ones(3)), :shape, "(2, 3)")
    step!(optimizer, layer, gradient(m -> sum(m([1.0f0, 0, 0])), layer)[1])
    @test Array(layer([1.0f0, 0, 0])) == [1, 2]
end

@case "agg, and labels in a row" begin
    scores, labels = randn(3, 4), [3, 1, 1, 2]
    terms = [-reference_logsoftmax(scores)[labels[i], i] for i in 1:4]
    @test same(logitcrossentropy(scores, labels; agg = identity), terms') && same(logitcrossentropy(on(scores), [3 1 1 2]; agg = sum), sum(terms))
    @test mse(scores, 0scores; agg = maximum) ≈ maximum(abs2, scores) && same(binarycrossentropy([0.5], [1]; agg = identity), [log(2)])
end

@case "negative and :same padding at any stride" begin
    x = randn(7, 6, 2, 2)
    for (pad, sides) in (:same => (1, 2, 1, 1), -1 => (-1, -1, -1, -1), (2, -1, -1, 0) => (2, -1, -1, 0))
        layer = DEVICE(f64(Conv((4, 3), 2 => 3; pad, stride = (2, 3), bias = false)))
        @test same(deepcopy(layer)(x), reference_conv(x, Array(layer.weight); pad = sides, stride = (2, 3)))
    end
    @test same(MaxPool((2, 2); pad = (-1, 0))(x), reference_pool(maximum, x[2:6, :, :, :], (2, 2)))
    for (pad, sides) in (:same => (0, 1, -1, 0), (-2, -3, 1, -1) => (-2, -3, 1, -1))
        layer = DEVICE(f64(ConvTranspose((3, 2), 2 => 1; pad, stride = (2, 3))))
        y = Array(layer(x)) .- Array(layer.bias)
        seed = randn(size(y))
        @test sum(y .* seed) ≈ sum(reference_conv(seed, Array(layer.weight); pad = sides, stride = (2, 3)) .* x)
        @test pad !== :same || size(y) == (14, 18, 1, 2)
    end
end

@case "calls on arrays infer their types" begin
    Image, Rows = Array{Float32,4}, Matrix{Float64}
    for (f, types, result) in ((Core.kwcall, (@NamedTuple{pad::Int}, typeof(conv), Image, Image), Image), (conv_transpose, (Image, Image), Image),
                               (maxpool, (Image, Dims{2}), Image), (batchnorm, (Image,), Image), (relu, (Image,), Image),
                               (softmax, (Rows,), Rows), (layernorm, (Rows,), Rows), (batched_mul, (Rows, Array{Float64,3}), Array{Float64,3}),
                               (onecold, (Rows,), Vector{Int}), (mse, (Rows, Rows), Float64), (logitcrossentropy, (Rows, Vector{Int}), Float64),
                               (binarycrossentropy, (Rows, Rows), Float64), (conv, (Tensor, Image), Tensor))
        @test Base.return_types(f, types) == [result]
    end
end

@case "errors speak Julia" begin
    x = randn(Float32, 7, 5, 3, 2)
    model = Chain(Conv((3, 3), 3 => 4), Chain(pool = MaxPool((2, 4)))) |> DEVICE
    @test refuses(() -> model(x), :shape, "in layer 2 of the Chain, Chain: in layer :pool of the Chain, MaxPool((2, 4)): maxpool: dimension 2 of input (5, 3, 4, 2) has 3")
    @test refuses(() -> DEVICE(Dense(4 => 2))(x), :shape, "Dense: input (7, 5, 3, 2) has 7 features, but weight (4, 2)")
    @test refuses(() -> on(x) .+ ones(7, 4), :shape, "dimension 2 has sizes 5 and 4") && refuses(() -> on(ones(2, 3)) * ones(2, 3), :shape, "(2, 3) and (2, 3)")
    @test refuses(() -> Array(DEVICE(Embedding(4 => 3))([5])), :index, "index 5 is out of range")
    @test refuses(() -> logitcrossentropy(on(ones(3, 2)), [0, 1]), :index, "the label 0 is not between 1 and 3")
end
