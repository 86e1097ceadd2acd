# `accelerate` without a framework: models that are written for arrays, against those same arrays and finite differences.

struct Affine{W<:AbstractMatrix,B}
    weight::W
    bias::B
end
(layer::Affine)(x::AbstractMatrix) = tanh.(times(layer.weight, x) .+ layer.bias)
times(a, b) = a * b
times(a::Array, b::Array) = product(a, b)
affine(inputs, outputs) = Affine(randn(outputs, inputs), randn(outputs))

struct Stack{L}
    layers::L
end
(stack::Stack)(x) = foldl((y, layer) -> layer(y), stack.layers; init = x)

struct Averaging{A}
    total::A
end
(layer::Averaging)(x) = (layer.total .= 0.5 .* layer.total .+ vec(sum(x; dims = 2)); x .+ 0.1 .* randn(size(x)))

mutable struct Counting
    calls::Int
end
(layer::Counting)(x) = (layer.calls += 1; x .* layer.calls)

struct Concrete
    weight::Matrix{Float64}
end
(layer::Concrete)(x) = times(layer.weight, x)

struct Inspecting{L}
    inner::L
end
(layer::Inspecting)(x) = layer.inner isa Affine ? layer.inner(x .* x[1]) : x

function stand_in_rule end
stopped(x) = x
stand_in_rule(::typeof(stopped), x) = zero(x)

fast_twin(model) = Briki.accelerate(deepcopy(model); device = DEVICE)
tracked(model, inputs...; options...) = Briki.attempt(Briki.Engine(DEVICE), model, inputs, values(options), (stand_in_rule,))

"Fails where a model would fall back on arrays, which give the same numbers."
function accelerated_value(model, inputs...)
    fast = fast_twin(model)
    value = fast(inputs...)
    return runs_whole(fast) ? value : error("it did not run on ", DEVICE)
end

@case "the model's arrays and its results are on the device that was asked for" begin
    layer, x = affine(3, 2), randn(3, 4)
    @test accelerated_value(x -> device.((x, layer.weight, layer.bias, layer(x), similar(x))), x) == ntuple(_ -> DEVICE, 5)
    @test device(tracked(layer, x).results.original) == DEVICE
end

@case "functions of arrays give the same on tensors" begin
    x, v = randn(4, 3, 2), randn(4)
    for f in (x -> x[2:3, :, end] .* x[[1, 1], :, 1], x -> permutedims(x, (3, 1, 2)), x -> reshape(x, :, 2)', x -> x .* v .+ 0.5 ./ (1 .+ x .^ 2),
              x -> cat(x, 2x, ones(4, 3); dims = 3), x -> [v x[:, :, 1]], x -> reduce(vcat, [x[:, :, 1], x[:, :, 2]]), x -> stack(eachslice(x; dims = 2)),
              x -> x ./ sum(abs2, x) .- maximum(x; dims = 2), x -> repeat(x; inner = (2, 1, 1), outer = (1, 2, 1)), x -> reverse(cumsum(x; dims = 1); dims = 2),
              x -> (y = zero(x); y[1:2, :, :] = x[3:4, :, :]; y .+= x), x -> dropdims(sum(x; dims = 1); dims = 1), x -> Float32.(x) .* 0.5,
              x -> (sum(x) > 0 ? x : -x, (; total = sum(x), rank = ndims(x))), x -> x .+ randn!(similar(x)), x -> map(sin, x),
              x -> stack(Any[x[:, :, 1], 2x[:, :, 2]]; dims = 2))
        fast = fast_twin(f)
        @test agree((Random.seed!(2); fast(x)), (Random.seed!(2); f(x))) && runs_whole(fast)
    end
end

@case "gradients have the model's structure, for each place of a tied array" begin
    layer, x, scale = affine(3, 3), randn(3, 4), rand(3)
    model = Stack((layer, y -> y .* scale, Stack([layer])))
    run, seed = tracked(model, x), randn(3, 4)
    later = tracked(model, 2x) # a second pass before the first one's gradient
    (; layers), (dx,), _ = Briki.pull_back(run, seed)
    @test same(run.results.copy, model(x)) && same(later.results.copy, model(2x))
    @test same(dx, finite_differences(x -> sum(model(x) .* seed), x); rtol = 1e-7)
    @test same(layers[1].weight, finite_differences(w -> sum(Stack((Affine(w, layer.bias), model.layers[2:3]...))(x) .* seed), layer.weight); rtol = 1e-7)
    @test same(layers[3].layers[1].bias, finite_differences(b -> sum(Stack((model.layers[1:2]..., Affine(layer.weight, b)))(x) .* seed), layer.bias); rtol = 1e-7)
    @test size(layers[2].scale) == (3,) && same(Briki.pull_back(run, 2seed)[2][1], 2dx)
    _, (_, dt), (; shift) = Briki.pull_back(tracked((x, t; shift) -> (x, x .* t .+ shift), x, 2.0; shift = ones(3)), (nothing, seed))
    @test dt ≈ sum(x .* seed) && same(shift, vec(sum(seed; dims = 2)))
end

@case "each call sees the model as it is now, and its writes reach it" begin
    average = Averaging(zeros(2))
    model = Stack((affine(3, 2), average, average))
    fast = fast_twin(model)
    for count in (4, 4, 1, 7, 4, 4)
        x = randn(3, count)
        @test same((Random.seed!(count); fast(x)), (Random.seed!(count); model(x)))
        foreach(each -> each.layers[1].weight .*= 0.9, (model, fast))
    end
    @test same(fast.layers[2].total, average.total) && runs_whole(fast) && occursin("captured", string(Briki.explain(fast; kernels = true)))
    @test refuses(() -> Briki.accelerate(Dense(2 => 2)), :argument, "compile")
end

@case "what cannot run on tensors runs on arrays, once, and explain says why" begin
    for (layer, reason) in (Counting(0) => "changes a Counting", Concrete(randn(2, 2)) => "only an Array fits", (y -> y .* y[1]) => "single elements",
                            (y -> (_ -> rand()).(y)) => "cannot broadcast", (y -> (z -> z + rand()).(y)) => "draws a random number",
                            (y -> (z = copy(y); vec(z) .= 0; z)) => "shares its memory", Inspecting(affine(2, 2)) => "single elements")
        model = Stack((first = affine(3, 2), average = Averaging(zeros(2)), layer))
        fast, x = fast_twin(model), randn(3, 4)
        @test all(_ -> same((Random.seed!(1); fast(x)), (Random.seed!(1); model(x))), 1:2) && same(fast.layers.average.total, model.layers.average.total)
        @test all(occursin(string(Briki.explain(fast))), [reason, "layers.first, Affine: runs in Briki on $DEVICE"])
    end
    fast = fast_twin(affine(3, 2))
    @test thrown(() -> fast(randn(2))) isa MethodError && size(fast(randn(3, 1))) == (2, 1) && runs_whole(fast)
    @test occursin("`stopped` has a gradient rule", tracked(Stack((affine(3, 2), y -> y .* stopped(y))), randn(3, 1)).reason)
end

@case "neighbours in a chain are joined once they have run" begin
    engine, layers = Briki.Engine(DEVICE), (affine(2, 2), affine(2, 2), y -> y .* y[1], affine(2, 2))
    for (run, part) in Briki.chain_runs(engine, 4)
        Briki.run_model(part, layers[only(run)], (randn(2, 3),), (;))
    end
    @test first.(Briki.chain_runs(engine, 4)) == [1:2, 3:3, 4:4]
end

@case "convolution, normalisation and dropout by NNlib's conventions" begin
    x, w, geometry = randn(7, 6, 2, 3), randn(3, 2, 2, 4), (; stride = (2, 1), pad = (1, 0, 0, 2), dilation = (1, 2), groups = 1)
    y, seed = reference_conv(x, reverse(w; dims = (1, 2)); geometry...), randn(3, 6, 4, 3)
    run = tracked((x, w) -> Briki.convolve(x, w; flips = true, geometry...), x, w)
    dx, dw = Briki.pull_back(run, seed)[2]
    @test same(run.results.copy, y) && sum(dw .* w) ≈ sum(y .* seed) ≈ sum(dx .* x)
    @test same(accelerated_value((y, w) -> Briki.convolve_transposed(y, w, (7, 6); flips = true, geometry...), seed, w), dx)
    norm(x, running) = Briki.normalize_channels("batch_norm", x, nothing, nothing, running; training = true, momentum = 0.5, eps = 1e-5)
    normalized, (running_mean, _) = accelerated_value(norm, x, (zeros(2), ones(2)))
    @test same(normalized, standardized(x, (1, 2, 4))) && same(running_mean, vec(average(x; dims = (1, 2, 4))) / 2)
    @test all(dims -> same(accelerated_value(x -> Briki.standardize(x, dims, 1e-5), x), standardized(x, dims)), (1:2, 3))
    @test same(accelerated_value(x -> Briki.dropout_mask(Xoshiro(1), x, 0.25, (1, 3)), x), (rand(Xoshiro(1), 7, 1, 2, 1) .> 0.25) ./ 0.75)
end

"Convolution, batch norm, ReLU, pooling and a product. Like Flux's layers, it trains inside a gradient."
struct ConvNet{P,R}
    trained::P
    running::R
end

function (net::ConvNet)(x::Briki.Traced)
    (; kernel, scale, shift, weight), training = net.trained, Briki.mode(:grad) != 0
    y = Briki.convolve(x, kernel; flips = true)
    y, after = Briki.normalize_channels("batch_norm", y, scale, shift, net.running; training, momentum = 0.5, eps = 1e-5)
    training && foreach(copyto!, net.running, after)
    return weight * reshape(Briki.on_tensors(maxpool, relu.(y), (2, 2)), :, size(x, 4))
end

"The same by loops, and the batch's mean and unbiased variance. It normalises by those unless it is given `running` ones."
function reference_net((; kernel, scale, shift, weight), x, running = nothing)
    y, by_channel = reference_conv(x, reverse(kernel; dims = (1, 2))), values -> reshape(values, 1, 1, :)
    mean = vec(average(y; dims = (1, 2, 4)))
    variance, count = vec(average((y .- by_channel(mean)) .^ 2; dims = (1, 2, 4))), length(y) ÷ length(mean)
    centre, spread = map(by_channel, something(running, (mean, variance)))
    z = max.((y .- centre) ./ sqrt.(spread .+ 1e-5) .* by_channel(scale) .+ by_channel(shift), 0)
    return product(weight, reshape(reference_pool(maximum, z, (2, 2)), :, size(x, 4))), (mean, variance .* count ./ (count - 1))
end

for (T, rtol) in (Float64 => 1e-7, Float32 => 1e-4)
    run_case("a training loop in $T sees each update, in training and in test mode", quote
        trained = (kernel = randn($T, 3, 2, 2, 3), scale = rand($T, 3) .+ 1, shift = randn($T, 3), weight = randn($T, 2, 6))
        fast, wide = Briki.accelerate(ConvNet(trained, (zeros($T, 3), ones($T, 3))); device = DEVICE), array -> Float64.(array)
        x, running, losses = randn($T, 4, 5, 2, 3), (zeros(3), ones(3)), Float64[]
        for step in 1:6
            weights, direction = map(wide, trained), map(array -> randn(size(array)), trained)
            run = Briki.attempt(Briki.engine_of(fast), Briki.unwrapped(fast), (x,), (;), (stand_in_rule,))
            y, (expected, batch) = run.results.copy, reference_net(weights, wide(x))
            running = map((old, new) -> (old + new) / 2, running, batch)
            @test y isa Matrix{$T} && same(y, expected; rtol = $rtol) && all(same.(fast.running, running; rtol = $rtol))
            grads = Briki.pull_back(run, 2y)[1].trained
            loss_along(t) = sum(abs2, reference_net(map((w, d) -> w + only(t) * d, weights, direction), wide(x))[1])
            @test map(typeof, grads) == map(typeof, trained)
            @test same([sum(map((g, d) -> sum(wide(g) .* d), grads, direction))], finite_differences(loss_along, [0.0]); rtol = $rtol)
            foreach((w, g) -> w .-= g ./ 1000, trained, grads)
            push!(losses, sum(abs2, y))
            @test same(fast(x), reference_net(map(wide, trained), wide(x), running)[1]; rtol = $rtol) && runs_whole(fast)
        end
        @test last(losses) < first(losses)
    end)
end

"Layers with the names and fields of Flux's."
module LikeFlux
    import Briki
    struct Chain
        layers::Any
    end
    struct Dense
        weight::Any
        bias::Any
        σ::Any
    end
    struct Conv
        weight::Any
        bias::Any
        σ::Any
        stride::Any
        pad::Any
        dilation::Any
        groups::Any
    end
    Conv(weight, bias, σ; stride, pad, dilation, groups) = Conv(weight, bias, σ, stride, pad, dilation, groups)
    flatten = Briki.flatten
    trainables(model) = (found = Any[]; Briki.map_arrays((_, array) -> last(push!(found, array)), model); found)
end

@case "Flux's layers convert and come back, with their ties" begin
    x, w, dense, own = randn(4, 3, 1, 5), randn(3, 2, 1, 1), LikeFlux.Dense(randn(4, 4), randn(4), tanh), affine(4, 2)
    model = LikeFlux.Chain((LikeFlux.Conv(w, false, identity, (1, 1), (0, 0), (1, 1), 1), y -> reshape(y, 4, :), dense, dense, own))
    twin, twice = DEVICE(Briki.from_flux(model, LikeFlux)), Affine(dense.weight, dense.bias)
    @test same(twin(x), own(twice(twice(reshape(reference_conv(x, reverse(w; dims = (1, 2))), 4, :)))))
    @test twin[1] isa Conv && twin[3].weight === twin[4].weight && length(parameters(twin)) == 5
    back = Briki.to_flux(twin, LikeFlux)
    @test agree(back, model) && back.layers[3].weight === back.layers[4].weight
    @test refuses(() -> Briki.to_flux(Conv((3,), 1 => 1; pad = 1, pad_mode = :reflect), LikeFlux), :unsupported, "pad_mode")
    @test refuses(() -> Briki.from_flux(y -> stopped(y), LikeFlux, (stand_in_rule,)), :autograd, "gradient rule")
end
