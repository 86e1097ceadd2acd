# Against the real Flux, where it can be loaded. `accelerate.jl` has what needs none.

"In Float64, with other values than the initial zeros and ones."
varied(@nospecialize model) = Briki.map_arrays((_, array) -> array .+ 0.3 .* rand(size(array)...), model)

function trained_results(@nospecialize(model), @nospecialize inputs)
    Random.seed!(7)
    value, grads = zygote_results(Flux.Zygote, model, inputs...)
    return (; value, grads, inferred = model(inputs...), after = Briki.unwrapped(model))
end

function follows_flux(@nospecialize(layer), @nospecialize(inputs...); whole::Bool = true)
    model = varied(layer)
    fast = Briki.accelerate(deepcopy(model); device = DEVICE)
    return agree(trained_results(fast, inputs), trained_results(model, inputs)) && (!whole || always_ran_whole(fast))
end

"Converts there and back. A step of descent shows the gradients of the weights."
function converts(@nospecialize(layer), @nospecialize x)
    model = varied(layer)
    model isa Union{Flux.Dropout,Flux.AlphaDropout} && Flux.testmode!(model) # which draws other numbers
    twin = DEVICE(Briki.from_flux(model))
    agree(nograd(() -> Array(twin(x))), model(x)) && agree(Briki.to_flux(twin)(x), model(x)) || return false
    y, (theirs, their_input) = zygote_results(Flux.Zygote, model, x)
    ours, our_input = gradient((m, x) -> sum(m(x) .* seed_for(y)), twin, x)
    ours === nothing || step!(SGD(twin, 0.01), twin, ours)
    slopes = arrays_by_path(theirs)
    stepped = Briki.map_arrays((path, array) -> array .- 0.01 .* get(slopes, path, 0), model)
    return agree(our_input, their_input) && agree(Briki.to_flux(twin)(x), stepped(x))
end

function flux_layers()
    F, image, line, volume, rows = Flux, randn(9, 7, 4, 3), randn(9, 4, 3), randn(5, 4, 3, 2, 2), randn(5, 3)
    return Pair{Any,Any}[
        F.Dense(5 => 4, tanh) => rows, F.Dense(9 => 2, F.gelu; bias = false) => image, F.Scale(5, F.relu) => rows,
        F.Bilinear(5 => 2, F.σ) => rows, F.Maxout(() -> F.Dense(5 => 2), 3) => rows, F.WeightNorm(F.Dense(5 => 2)) => rows,
        F.Conv((3, 2), 4 => 6, F.relu; stride = (2, 1), pad = (0, 1, 2, 3), dilation = (1, 2), groups = 2) => image,
        F.Conv((4, 2), 4 => 2; pad = F.SamePad(), stride = 2) => image, F.Conv((3, 2), 4 => 2; pad = (-1, 1, 0, -1)) => image,
        F.Conv((3,), 4 => 2) => line, F.Conv((3, 2, 1), 2 => 3; pad = 1) => volume, F.DepthwiseConv((3, 2), 4 => 8) => image,
        F.CrossCor((3, 2), 4 => 2, F.elu; pad = (1, 0)) => image,
        F.ConvTranspose((3, 2), 4 => 6, F.swish; stride = (2, 3), pad = (1, 0, 0, 1), outpad = (1, 0), groups = 2) => image,
        F.ConvTranspose((3, 3), 4 => 2; stride = 2, pad = (0, -1, 0, -1)) => image,
        F.ConvTranspose((4, 3), 4 => 2; stride = 2, pad = F.SamePad()) => image,
        F.MaxPool((3, 2); pad = (1, 0), stride = (2, 1)) => image, F.MaxPool((2, 2); pad = F.SamePad()) => image,
        F.MeanPool((3, 2); pad = 1, stride = (1, 2)) => image, F.GlobalMaxPool() => image, F.GlobalMeanPool() => image,
        F.AdaptiveMaxPool((4, 3)) => image, F.AdaptiveMeanPool((4, 3)) => image, F.AdaptiveMeanPool((1, 1)) => image,
        F.BatchNorm(4, F.relu; momentum = 0.3f0) => image, F.BatchNorm(5; affine = false, track_stats = false) => rows,
        F.InstanceNorm(4; affine = true, track_stats = true) => image, F.InstanceNorm(4) => line, F.GroupNorm(4, 2, F.swish) => image,
        F.LayerNorm(9, 7, F.relu) => 1e-4 * image, F.LayerNorm(5; affine = false) => rows,
        F.Dropout(0.4) => image, F.Dropout(0.4; dims = 3) => image, F.AlphaDropout(0.3) => image,
        F.Upsample(scale = (2, 3)) => image, F.Upsample(:bilinear; scale = (2, 1.5)) => image, F.Upsample(:bilinear; size = (5, 11)) => image,
        F.Upsample(:trilinear; scale = 2) => volume, F.PixelShuffle(2) => image,
        F.Chain(a = F.SkipConnection(F.Dense(5 => 5), +), b = F.Parallel(vcat, F.Dense(5 => 2), identity), c = F.softmax) => rows,
        F.Chain([F.flatten, x -> Flux.leakyrelu.(x, 0.2), F.logsoftmax]) => image,
        F.RNN(9 => 2) => line, F.LSTM(9 => 2) => line, F.GRU(9 => 2) => line, F.GRUv3(9 => 2) => line]
end

struct ScaledByFlux{L,A}
    inner::L
    gain::A
end
(layer::ScaledByFlux)(x::AbstractArray) = layer.inner(x) .* layer.gain .+ 0.1 .* randn(size(layer.gain))

struct ByElement{L}
    inner::L
end
(layer::ByElement)(x) = (y = layer.inner(x); y .* y[1, 1])

reversed_gradient(x) = x

has_flux = found("Flux", "Flux") # by itself, so that what follows sees Flux's methods
if has_flux
    stop_interpreting()
    Flux.ChainRulesCore.rrule(::typeof(reversed_gradient), x) = x, dy -> (Flux.NoTangent(), -dy)

    for (layer, x) in flux_layers()
        global LAYER, INPUT = layer, x
        @case "$(first(repr(layer), 90)) has Flux's value and gradient" begin
            @test follows_flux(LAYER, INPUT)
            @test converts(LAYER, INPUT)
        end
    end

    @case "layers with other inputs" begin
        @test follows_flux(Flux.Embedding(6 => 3), [6 1; 2 2; 3 4]) && converts(Flux.Embedding(6 => 3), [6 1; 2 2; 3 4])
        @test follows_flux(Flux.EmbeddingBag(6 => 3), [6 1; 2 2; 3 4]) && follows_flux(Flux.Dense(6 => 3), Flux.onehotbatch([6, 1], 1:6))
        @test follows_flux(Flux.MultiHeadAttention(8; nheads = 2), randn(8, 3, 2), randn(8, 5, 2))
        attention, tokens = varied(Flux.MultiHeadAttention(8; nheads = 2, bias = true)), randn(8, 3, 2)
        twin = DEVICE(Briki.from_flux(attention))
        @test twin isa MultiHeadAttention && agree(Array.(twin(tokens)), attention(tokens)) && agree(Briki.to_flux(twin), attention)
        @test follows_flux(Flux.PairwiseFusion(+, Flux.Dense(2 => 2), Flux.Dense(2 => 3)), randn(2, 4), randn(2, 4))
        @test follows_flux(Flux.Chain(x -> Float64.(x), Flux.Dropout(0.5), Flux.Dense(2 => 2)), rand(Bool, 2, 4))
        @test thrown(() -> Briki.accelerate(Flux.Embedding(6 => 3))([0])) isa BoundsError
    end

    @case "NNlib's functions of tensors" begin
        N, x, w = Flux.NNlib, randn(7, 6, 2, 2), randn(3, 2, 2, 4)
        for f in (x -> N.conv(x, w; pad = 1), x -> N.conv(x, w, N.DenseConvDims(x, w; flipkernel = true)), x -> N.depthwiseconv(x, w[:, :, :, 1:2]),
                  x -> N.maxpool(x, (3, 2)), x -> N.meanpool(x, (2, 2); pad = 1), x -> N.upsample_bilinear(x, (2, 3)),
                  x -> N.upsample_nearest(x, (2, 3)), x -> N.pad_zeros(x, (1, 2, 0, 1)), x -> N.pad_reflect(x, (1, 2, 0, 1)),
                  x -> N.pad_repeat(x, (1, 2)), x -> N.pad_circular(x, (1, 2)), x -> N.pad_symmetric(x, (2, 1)), x -> N.softmax(x; dims = 2),
                  x -> N.logsumexp(x; dims = 2), x -> N.batched_mul(N.batched_transpose(x[:, :, :, 1]), x[:, :, :, 2]),
                  x -> N.gather(x, [2, 2, 1]), x -> N.glu(x, 2), x -> N.unfold(x, (3, 2, 2, 1); pad = 1),
                  x -> N.grid_sample(x, reshape(sin.(1:24), 2, 3, 2, 2)), x -> N.dot_product_attention(x[1:4, :, :, 1], x[2:5, :, :, 2], x[3:6, :, :, 1]; nheads = 2)[1],
                  (getglobal(N, name) for name in N.ACTIVATIONS if name !== :rrelu)...)
            @test same(f(on(x)), f(x); rtol = 1e-9)
        end
    end

    @case "training follows Flux with tied and frozen weights, and changing batches" begin
        shared, table = Flux.Dense(4 => 4, tanh), randn(Float32, 4, 3)
        model = Flux.f64(Flux.Chain(Flux.Dense(table), shared, Flux.Dropout(0.2), ScaledByFlux(shared, rand(4)), Flux.BatchNorm(4), Flux.Dense(table')))
        runs = map((deepcopy(model), Briki.accelerate(deepcopy(model); device = DEVICE))) do trained
            Random.seed!(3)
            optimiser = Flux.setup(Flux.Adam(0.01), trained)
            Flux.freeze!(optimiser.layers[1].bias)
            Flux.train!((m, x) -> sum(abs2, m(x) .- 1) + sum(abs2, m[2].weight), trained, [randn(3, n) for n in (5, 5, 3, 8, 5)], optimiser)
            trained
        end
        @test agree(Flux.state(runs[2]), Flux.state(runs[1]); rtol = 1e-7) && runs_whole(runs[2])
    end

    # Zygote 0.7 by itself counts the first call twice, for a mutable layer in a chain.
    @case "two passes before one gradient, of a model that is or holds a mutable layer" begin
        x, loss = randn(3, 4), (m, x) -> sum(m(x)) + sum(m(2x)) + sum(m.layers[1].β)
        @test Flux.gradient(loss, Briki.accelerate(Flux.f64(Flux.Chain(Flux.BatchNorm(3))); device = DEVICE), x)[1].layers[1].β ≈ fill(9, 3)
        @test Flux.gradient(m -> sum(m(x)) + sum(m(2x)) + sum(m.β), Briki.accelerate(Flux.f64(Flux.BatchNorm(3)); device = DEVICE))[1].β ≈ fill(9, 3)
    end

    @case "it sees what is changed, loaded or converted afterwards" begin
        make() = Flux.Chain(Flux.Conv((2, 2), 1 => 2), Flux.BatchNorm(2), Flux.flatten, Flux.Dense(12 => 2))
        model, other, x = make(), make(), randn(Float32, 4, 3, 1, 5)
        fast = Briki.accelerate(model; device = DEVICE)
        foreach(_ -> fast(x), 1:4)
        @test Flux.loadmodel!(fast, Flux.state(other))(x) ≈ other(x) ≈ Flux.loadmodel!(make(), Flux.state(fast))(x)
        model[1].weight .*= 2
        model[2].μ = ones(Float32, 2)
        @test fast(x) ≈ model(x) && fast(x) isa Matrix{Float32} && Flux.f64(fast)(Float64.(x)) ≈ model(x) && Flux.outputsize(fast, size(x)) == (2, 5)
        flat, rebuild = Flux.destructure(fast)
        slope(rebuild) = Flux.gradient(w -> sum(abs2, rebuild(w)(x)), flat)[1]
        @test slope(rebuild) ≈ slope(Flux.destructure(model)[2])
        @test Flux.trainmode!(fast)(x) ≈ model(x) && model[2].active && runs_whole(fast)
        @test thrown(() -> fast(x[:, 1:2, :, :])) isa DimensionMismatch && (fast(x); runs_whole(fast))
        Flux.testmode!(fast)
        @test Flux.jacobian(fast, x)[1] ≈ Flux.jacobian(model, x)[1]
    end

    @case "a converted model compiles, and goes into files" begin
        model = Flux.Chain(Flux.Conv((3, 2), 1 => 2, Flux.relu), Flux.BatchNorm(2), x -> tanh.(x), Flux.flatten, Flux.Dense(12 => 3), Flux.Scale(3))
        x, y, twin = randn(Float32, 5, 3, 1, 4), [1, 2, 3, 1], DEVICE(Briki.from_flux(model))
        optimizer = Adam(twin, 0.02)
        train! = compile((x, y) -> (zerograd!(optimizer); loss = logitcrossentropy(twin(x), y); backward!(loss); step!(optimizer); loss))
        losses = [only(train!(x, y)) for _ in 1:20]
        trained, folder = Briki.to_flux(twin), mktempdir()
        @test losses[end] < losses[1] / 2 && same(nograd(() -> twin(x)), trained(x); rtol = 1e-5)
        Briki.save(joinpath(folder, "twin.safetensors"), twin)
        @test agree(Briki.to_flux(Briki.load!(Briki.from_flux(model), joinpath(folder, "twin.safetensors"))), trained)
        Briki.save_onnx(joinpath(folder, "twin.onnx"), twin, x; dynamic = (; input = 4 => "batch"))
        @test same(Briki.load_onnx(joinpath(folder, "twin.onnx"))(x[:, :, :, 1:3]), trained(x)[:, 1:3]; rtol = 1e-5)
    end

    @case "what cannot run in Briki stays with Flux" begin
        model = Flux.Chain(Flux.Dense(3 => 4), Flux.BatchNorm(4), ByElement(Flux.Dense(4 => 4)), x -> reversed_gradient(x), Flux.Dense(4 => 2), Flux.relu)
        @test follows_flux(model, randn(3, 5); whole = false)
        @test follows_flux(Flux.Chain(Flux.Dense(3 => 3), x -> x .* Flux.ignore_derivatives(() -> 2x)), randn(3, 5); whole = false)
        model, x = varied(model), randn(3, 5)
        fast = Briki.accelerate(deepcopy(model); device = DEVICE)
        for _ in 1:2
            @test agree(trained_results(fast, (x,)), trained_results(model, (x,)))
        end
        Flux.gradient(m -> sum(m(x)), fast)
        report = string(Briki.explain(fast))
        @test all(occursin(report), ["layers 1:2, Chain: runs in Briki", "single elements", "inner, Dense: runs in Briki", "`reversed_gradient` has a gradient rule"])
    end

    @case "a gradient of a gradient, and implicit parameters" begin
        model, x = varied(Flux.Dense(3 => 2, tanh)), randn(3, 4)
        fast = Briki.accelerate(model; device = DEVICE)
        penalty(m) = sum(abs2, Flux.Zygote.gradient(x -> sum(m(x)), x)[1])
        @test agree(Flux.gradient(penalty, fast), Flux.gradient(penalty, model))
        @test Flux.Zygote.gradient(() -> sum(fast(x)), Flux.Zygote.Params([model.weight]))[model.weight] ≈ Flux.gradient(m -> sum(m(x)), model)[1].weight
    end
end
