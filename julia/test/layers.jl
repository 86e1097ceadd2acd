ready(layer) = layer |> f64 |> DEVICE
per_channel(tensor) = reshape(Array(tensor), 1, 1, :)

@case "convolution takes its tuples in Julia's order, and never flips" begin
    x = randn(9, 7, 4, 2)
    for (options, pad) in (((;), (0, 0, 0, 0)), ((stride = (2, 1), pad = (1, 2)), (1, 1, 2, 2)),
                           ((dilation = (1, 2), pad = (0, 1, 2, 3), groups = 2), (0, 1, 2, 3)), ((; pad = :same), (1, 1, 0, 1)))
        layer = ready(Conv((3, 2), 4 => 6; options...))
        w = Array(layer.weight)
        expected = reference_conv(x, w; options..., pad)
        @test size(w) == (3, 2, 4 ÷ get(options, :groups, 1), 6)
        @test same(layer(x), expected .+ per_channel(layer.bias))
        @test same(conv(x, w; options...)::Array, expected) && same(conv(on(x), w; options...)::Tensor, expected)
    end
    line = ready(Conv((3,), 4 => 2; pad = (2, 0), bias = false))
    @test line.bias === nothing
    @test same(line(x[:, 1, :, :]), reference_conv(x[:, 1:1, :, :], reshape(Array(line.weight), 3, 1, 4, 2); pad = (2, 0, 0, 0))[:, 1, :, :])
    @test size(Conv((1, 2, 3), 1 => 2)(zeros(Float32, 4, 4, 4, 1, 1))) == (4, 3, 2, 2, 1)
    @test refuses(() -> ready(Conv((3, 3), 3 => 2))(x), :shape, "4 channels") && refuses(() -> Conv((3, 3), 3 => 2; strde = 2), :argument, "strde")
end

@case "a transposed convolution is the adjoint of a convolution" begin
    layer = ready(ConvTranspose((3, 2), 2 => 4; stride = (2, 1), outpad = (1, 0), bias = false))
    y, x = randn(3, 4, 2, 2), randn(8, 5, 4, 2)
    @test same(dot(layer(y), x), sum(reference_conv(x, Array(layer.weight); stride = (2, 1)) .* y))
end

@case "pooling and resizing" begin
    x = randn(6, 4, 2, 2)
    @test same(ready(MaxPool((3, 2)))(x), reference_pool(maximum, x, (3, 2))) && same(maxpool(x, 2), reference_pool(maximum, x, (2, 2)))
    @test same(ready(MeanPool((3, 2); stride = (1, 2)))(x), reference_pool(average, x, (3, 2), (1, 2)))
    @test same(ready(AdaptiveMeanPool((3, 1)))(x), reference_pool(average, x, (2, 4)))
    @test same(ready(AdaptiveMaxPool((1, 2)))(x), reference_pool(maximum, x, (6, 2)))
    @test same(ready(GlobalMeanPool())(x), average(x; dims = (1, 2))) && same(ready(GlobalMaxPool())(x), maximum(x; dims = (1, 2)))
    @test same(ready(Upsample(; scale = (2, 3)))(x), repeat(x; inner = (2, 3, 1, 1))) && size(Upsample(:bilinear; size = (5, 9))(x)) == (5, 9, 2, 2)
    @test same(ready(PixelShuffle(2))(reshape(1.0:4.0, 1, 1, 4, 1)), reshape(1.0:4.0, 2, 2, 1, 1))
end

@case "dense layers, embeddings and activations" begin
    layer, x = ready(Dense(3 => 2, tanh)), randn(3, 5)
    @test size(layer.weight) == (3, 2) && same(layer(x), tanh.(product(Array(layer.weight)', x) .+ Array(layer.bias)))
    table = ready(Embedding(4 => 3; padding = 2))
    @test same(table([4 1; 2 2]), Array(table.weight)[:, [4 1; 2 2]]) && Array(table([2])) == zeros(3, 1)
    @test refuses(() -> Array(table([0])), :index) && refuses(() -> table([1.0]), :type)
    @test same(relu(on(x)), max.(x, 0)) && same(leakyrelu.(x, 0.2), max.(x, 0.2x)) && same(swish.(on(x)), x ./ (1 .+ exp.(-x)))
    @test same(ready(PReLU(3; init = 0.5))(x), max.(x, 0.5x)) && relu(-1.0) === 0.0
    @test same(logsoftmax(on(x)), reference_logsoftmax(x)) && same(softmax(x; dims = 2), exp.(reference_logsoftmax(x, 2)))
    @test same(ready(OpLayer("clamp"))(x, -0.5, 0.5), clamp.(x, -0.5, 0.5))
end

@case "normalisation, and the train and test modes" begin
    x = randn(5, 3, 4, 2) .+ 1
    layer = ready(BatchNorm(4; momentum = 0.5))
    @test same(layer(x), standardized(x, (1, 2, 4))) && same(layer.running_mean, vec(average(x; dims = (1, 2, 4))) / 2)
    @test same(testmode!(layer)(x), (x .- per_channel(layer.running_mean)) ./ sqrt.(per_channel(layer.running_var) .+ 1e-5))
    @test same(ready(InstanceNorm(4))(x), standardized(x, (1, 2))) && same(instancenorm(x), standardized(x, (1, 2)))
    grouped = reshape(standardized(reshape(x, 30, 4), 1), size(x))
    @test same(ready(GroupNorm(4, 2))(x), grouped) && same(groupnorm(x, 2), grouped)
    @test same(ready(LayerNorm((5, 3)))(x), standardized(x, (1, 2))) && same(layernorm(x), standardized(x, 1))
    running_mean, running_var = zeros(4), ones(4)
    @test same(batchnorm(x, fill(2.0, 4), ones(4); running_mean, running_var), 2standardized(x, (1, 2, 4)) .+ 1)
    @test same(running_mean, vec(average(x; dims = (1, 2, 4))) / 10)
    dropout = ready(Dropout(0.5))
    @test sort(unique(Array(dropout(ones(200))))) == [0, 2] && same(testmode!(dropout)(x), x)
end

@case "the mode follows the noting of gradients until it is set" begin
    model, x = ready(Chain(BatchNorm(2), Dropout(1))), randn(2, 8) .+ 5
    drops(f = model) = all(iszero, Array(f(x)))
    @test same(nograd(() -> model(x)), x / sqrt(1 + 1e-5)) && Array(model[1].running_mean) == [0, 0]
    @test withgradient(m -> sum(abs, m(x)), model).val == 0 && nograd(() -> withgradient(m -> sum(abs, m(x)), model).val) == 0
    @test same(model[1].running_mean, 0.19vec(average(x; dims = 2)))
    compiled = compile(model)
    for (set!, expected) in ((identity, (true, false)), (trainmode!, (true, true)), (testmode!, (false, false)),
                             (m -> testmode!(m, :auto), (true, false)), (m -> testmode!(m, false), (true, true)))
        set!(model)
        accuracy(model, [(x, ones(Int, 8))])
        for f in (model, compiled, deepcopy(model))
            @test (drops(f), nograd(() -> drops(f))) == expected
        end
    end
    @test refuses(() -> testmode!(model, :never), :argument, ":auto")
end

@case "Flux's numbers for padding, resizing, layer norm and saturated probabilities" begin
    x, w = randn(6, 5, 2, 1), randn(4, 2, 2, 3)
    @test same(conv(x, w; pad = SamePad(), dilation = (1, 3)), reference_conv(x, w; pad = (2, 1, 2, 1), dilation = (1, 3)))
    layer = ready(Conv((4, 2), 2 => 3; pad = SamePad(), bias = false))
    @test same(layer(x), reference_conv(x, Array(layer.weight); pad = (2, 1, 1, 0)))
    @test size(ready(ConvTranspose((4, 3), 2 => 1; pad = SamePad(), stride = 2))(x)) == (12, 10, 1, 1)
    @test vec(Array(MaxPool((2,); pad = SamePad(), stride = 1)(reshape([3.0, 1, 2], 3, 1, 1)))) == [3, 3, 2]
    @test same(vec(Upsample(:bilinear; scale = (2, 1), align_corners = true)(reshape([0.0, 3], 2, 1, 1, 1))), 0:3)
    @test same(ready(LayerNorm(2; eps = 1e-10))([-1e-3, 1e-3]), [-1e-3, 1e-3] / sqrt(1e-6 + 1e-5^2))
    @test binarycrossentropy([0f0, 1f0], [1, 0]) ≈ -log(eps(Float32)) && binarycrossentropy([0.0], [1]; eps = 0.5) ≈ log(2)
    @test same(gradient(p -> binarycrossentropy(p, [1]; reduction = :sum), on([0.0]))[1], [-1 / eps()])
    @test refuses(() -> binarycrossentropy([2.0], [1]), :argument, "logits")
end

@case "an activation gives a number what it gives a tensor, without calling the library" begin
    x = [-800; -30; -3:0.25:7; 30; 800; NaN]
    agree(f, options...) = all(isapprox.([f(each, options...) for each in x], Array(f(on(x), options...)); rtol = 1e-12, atol = 1e-12, nans = true))
    for f in (getfield(Briki, name) for name in names(Briki))
        f isa Briki.Activation && @test agree(f) && f(0.5f0) isa Float32
    end
    @test agree(gelu, :tanh) && all(f -> agree(f, 0.3), (leakyrelu, elu, celu, softshrink))
    a, b, counted = randn(4, 3), randn(4), (@atomic Briki.PRESSURE.new_tensors)
    @test relu.(a .+ b) == max.(a .+ b, 0) == map(relu, a .+ b) && (@atomic Briki.PRESSURE.new_tensors) == counted
    @test relu.([1, -2] .+ 1)::Vector{Int} == [2, 0] && relu6.([7 // 2, 9]) == [7 // 2, 6] && relu.(Real[1.5, -1]) == [1.5, 0]
    @test sigmoid.([0, 1]) == [0.5, 1 / (1 + exp(-1))]
end

@case "labels count from 1" begin
    scores, labels = randn(3, 4), [3, 1, 2, 3]
    each = [-reference_logsoftmax(scores)[label, i] for (i, label) in enumerate(labels)]
    @test same(logitcrossentropy(on(scores), labels), average(each)) && logitcrossentropy(scores, UInt8.(labels)) ≈ average(each)
    @test same(logitcrossentropy(on(scores), onehotbatch(labels, 1:3)), average(each))
    @test same(logitcrossentropy(on(scores), on(labels); reduction = :none), each)
    @test same(logitcrossentropy(on(scores), labels; ignore = 3), average(each[2:3]))
    @test same(logitcrossentropy(on(reshape(scores, 3, 2, 2)), reshape(labels, 2, 2); reduction = :none), reshape(each, 2, 2))
    @test same(logitcrossentropy(on(scores)', labels; dims = 2), average(each))
    @test onecold(scores) == vec(getindex.(argmax(scores; dims = 1), 1)) && onehotbatch([0, 2], 0:2) == [1 0; 0 0; 0 1]
    @test onecold(on([1.0 4; 2 3]), ["cat", "dog"]) == ["dog", "cat"] && onecold([1.0, 2], 0:1) == 1
    for bad in (0, 4, -99)
        @test refuses(() -> only(logitcrossentropy(on(scores), [bad, 1, 1, 1])), :index)
    end
end

@case "the other losses" begin
    x, y = randn(2, 3), rand(Bool, 2, 3)
    p = 1 ./ (1 .+ exp.(-x))
    expected = -average(@. y * log(p) + (1 - y) * log(1 - p))
    @test same(mse(on(x), p), average((x - p) .^ 2)) && same(mae(x, on(p); reduction = :sum), sum(abs, x - p))
    @test same(huber_loss(on(x), p; delta = 100), average((x - p) .^ 2) / 2)
    @test same(logitbinarycrossentropy(on(x), y), expected) && binarycrossentropy(p, y) ≈ expected
    @test refuses(() -> mse(on(x), ones(2)), :shape, "(2, 3)")
end
