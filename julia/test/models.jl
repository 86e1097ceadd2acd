struct Gated
    inner::Dense
    gain::Tensor
    offset::Tensor
    note::String
end
(gated::Gated)(x) = gated.inner(x) .* gated.gain .+ gated.offset
gated() = Gated(Dense(2 => 2), parameter(Float32[2, 3]), Tensor(Float32[1, 1]), "text")

struct Scale{T}
    factors::T
end
(scale::Scale)(x) = scale.factors .* x

mutable struct MutableScale
    factors::Any
end
(scale::MutableScale)(x) = scale.factors .* x

mutable struct Tap
    last::Any
end
(tap::Tap)(x) = tap.last = x

@case "keys are those of the same model in PyTorch" begin
    model = Chain(Conv((3, 3), 1 => 2, relu; bias = false), BatchNorm(2), flatten, Chain(head = gated()))
    @test collect(keys(Briki.state(model))) == ["0.weight", "2.weight", "2.bias", "2.running_mean", "2.running_var", "2.num_batches_tracked",
                                                "4.head.gain", "4.head.offset", "4.head.inner.weight", "4.head.inner.bias"]
    @test length(parameters(model)) == 6 && model[end][:head] isa Gated && length(model[1:2]) == 2
    @test repr(model[1:3]) == "Chain(Conv((3, 3), 1 => 2, relu; bias = false), BatchNorm(2), $(repr(flatten)))"
    @test endswith(repr("text/plain", model), "# 30 parameters")
end

@case "chains, skip connections, closures and structs compute what they say" begin
    x, a, b = randn(Float32, 2, 3), DEVICE(Dense(2 => 2, relu)), DEVICE(gated())
    kept = Tensor[]
    @test same(Chain(a, y -> (push!(kept, y); y), a, b)(x), Array(b(a(a(x))))) && same(kept[1], Array(a(x)))
    @test same(SkipConnection(a)(x), Array(a(x)) + x; rtol = 1e-6) && same(SkipConnection(a, vcat)(x), [Array(a(x)); x])
    @test same(Parallel(-, a, b)(x), Array(a(x)) - Array(b(x)); rtol = 1e-6) && same(Parallel(vcat, a, b)(x, 2x), Array([a(x); b(2x)]))
    @test length(parameters(y -> a(b(y)))) == 5 && length(parameters(Chain(a, a))) == 2
    input = on(x)
    @test same(Chain(Dropout(0), flatten, relu)(input), max.(x, 0)) && same(input, x)
end

@case "moving and converting keep a model's tensors and its optimizer" begin
    model = gated()
    optimizer, before = SGD(model, 1), vector_params(model)
    @test DEVICE(f64(model)) === model && all(t -> eltype(t) === Float64 && device(t) == DEVICE, values(Briki.state(model)))
    backward!(sum(model.gain))
    step!(optimizer)
    @test vector_params(model) == before - [1; 1; zeros(6)]
    x, labels = DEVICE((ones(2), [1]))
    @test device(x) == device(labels) == DEVICE && f32((ones(1), [1])) isa Tuple{Vector{Float32},Vector{Int}}
end

@case "the flat vector" begin
    model = small_network()
    model(small_batch()[1]) # which may lay the filters out anew
    @test vector_params(model) == reduce(vcat, vec.(Array.(parameters(model))))
    set_vars!(model, collect(1f0:60f0))
    @test Array(model[1].weight) == reshape(1:18, 3, 2, 1, 3) && Array(model[end].bias) == 58:60
    @test refuses(() -> set_vars!(model, ones(Float32, 3)), :shape, "60") && refuses(() -> vector_params(Chain(relu)), :argument, "nothing to train")
end

@case "load! copies everything or nothing" begin
    model = DEVICE(Dense(2 => 1))
    Briki.load!(model, Dict("weight" => [1.0; 2.0;;], "bias" => [3.0]))
    @test vector_params(model) == [1, 2, 3]
    @test occursin("bias", thrown(() -> Briki.load!(model, (; weight = zeros(2, 1)))).message)
    @test occursin("weight", thrown(() -> Briki.load!(model, (; bias = [0.0], weight = zeros(1, 2)))).message)
    @test vector_params(model) == [1, 2, 3] && vector_params(Briki.load!(model, (; bias = [0.0]); strict = false)) == [1, 2, 0]
end

@case "a layer's plain array is refused, and a closure's is a constant" begin
    x = ones(Float32, 2, 3)
    for layer in (Scale(ones(Float32, 2)), MutableScale(ones(Float32, 2)))
        model = DEVICE(Chain(Dense(2 => 2), layer))
        @test refuses(() -> gradient(m -> sum(m(x)), model), :type, "1.factors") && refuses(() -> Adam(model), :type, "parameter(array)")
        @test refuses(() -> gradient(l -> sum(l(on(x))), layer), :type, "factors")
        Briki.load!(model, Dict("0.weight" => Float32[1 0; 0 1], "0.bias" => [0, 0]))
        @test Array(model(x)) == x
    end
    model = Chain(Dense(2 => 2), Scale(ones(Float32, 2)))
    @test refuses(() -> parameters(model), :type, "1.factors") && endswith(repr("text/plain", model), "# 6 parameters")
    @test refuses(() -> Briki.state(Scale((ones(2), ones(2)))), :type, "factors.1")
    @test Array(gradient(l -> sum(l(x)), DEVICE(Scale(parameter(ones(Float32, 2)))))[1]["factors"]) == [3, 3]
    model = DEVICE(Chain(y -> y .- x, Dense(2 => 2), Scale([1, 2])))
    @test length(Adam(model).groups[1]) == length(gradient(m -> sum(m(x)), model)[1]) == 2
end

@case "what a model caches is no parameter" begin
    kept = Tensor[]
    fresh() = DEVICE(Chain(Tap(nothing), Dense(2 => 2), Tap(nothing), y -> last(push!(kept, 2y)), Tap(nothing)))
    model, x = fresh(), ones(Float32, 2, 5)
    optimizer = SGD(model, 0.1)
    for input in (x, x, on(x))
        step!(optimizer, model, gradient(m -> sum(m(input)), model)[1])
        @test length(vector_params(model)) == 6
    end
    @test collect(keys(gradient((m, x) -> sum(m(x)), model, x)[1])) == ["1.weight", "1.bias"]
    @test length(parameters(deepcopy(model))) == length(parameters(f64(model))) == 2
    tapped = DEVICE(Chain(Dense(2 => 2), Tap(nothing)))
    tapped(x)
    @test collect(keys(Briki.state(tapped))) == ["0.weight", "0.bias"]
    # A result of ops that is there all along may be a running mean, or a weight after an inner step.
    derived = MutableScale(2parameter(ones(Float32, 2); device = DEVICE))
    @test haskey(Briki.state(derived), "factors") && Array(gradient(l -> sum(l(x)), derived)[1]["factors"]) == [5, 5]
end

@case "the meta device gives sizes without values" begin
    @test size(device("meta")(small_network())(zeros(device("meta"), 6, 5, 1, 1000))) == (3, 1000)
end
