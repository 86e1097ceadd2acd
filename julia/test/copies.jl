using Serialization: serialize, deserialize

through_a_stream(value) = deserialize(IOBuffer(sprint(serialize, value)))

for (how, duplicate) in ("deepcopy" => deepcopy, "serialize" => through_a_stream)
    @eval duplicate(value) = $duplicate(value)

    @case "$how gives an independent model with the same ties, mode and frozen tensors" begin
        tied = Dense(2 => 2, relu)
        layers = testmode!(DEVICE(f64(Chain(tied, BatchNorm(2), tied, Dropout(0.5), Conv((1,), 1 => 1)))))
        Briki.requires_grad!(layers[2].bias, false)
        Briki.load!(layers[2], (; running_mean = [1, 2]); strict = false)
        model, x, generator = (; first = DEVICE(tied.weight), layers), randn(2, 3), Briki.random_state()
        twin, expected = duplicate(model), Array(layers[1:4](x))
        set_vars!(model, zero(vector_params(model)))
        @test same(twin.layers[1:4](x), expected) && length(parameters(twin)) == length(parameters(model)) == 5
        @test twin.first === twin.layers[3].weight && repr(twin.layers) == repr(layers) && Briki.random_state() == generator
    end

    @case "$how keeps every kind of tensor" begin
        for tensor in (on([1 2; 3 4])', on([true]), on(zeros(0, 2)), sum(on([1.5])), Briki.cast(Briki.BFloat16, on([1.0, 3.0])))
            twin = duplicate(tensor)
            @test Array(twin) == Array(tensor) && eltype(twin) === eltype(tensor) && device(twin) == DEVICE
        end
        @test size(duplicate(zeros(device("meta"), 1 << 20, 1 << 20))) == (1 << 20, 1 << 20)
    end

    @case "$how keeps a run's optimizer, schedule and scaler" begin
        model, (x, y) = small_network(BatchNorm(3)), small_batch()
        optimizer = Briki.add_group!(Adam(model[1:2], 0.1; amsgrad = true), model[3:end]; lr = 0.2, betas = (0.5, 0.6))
        run = (; model, optimizer, schedule = Schedule(optimizer, :exponential; gamma = 0.5), scaler = GradScaler(init_scale = 2, growth_interval = 1))
        function train!((; model, optimizer, schedule, scaler))
            zerograd!(optimizer)
            backward!(scaler(logitcrossentropy(model(x), y)))
            step!(scaler, optimizer), step!(scaler), step!(schedule)
            return [vector_params(model[3:end]); only(Briki.state(scaler)["scale"]); Briki.hyperparameter(optimizer, :lr; group = 2)]
        end
        train!(run)
        twin = duplicate(run)
        @test same(train!(twin), train!(run); rtol = 1e-5)
    end
end

@case "what cannot be copied is refused" begin
    model = Dense(2 => 2)
    @test refuses(() -> deepcopy(Adam(model)), :unsupported, "(model, optimizer)")
    @test refuses(() -> through_a_stream(Briki.Problem(model, [([1], [1])], [([1], [1])])), :unsupported, "Problem")
end

@case "models, tensors, devices and optimizers work in a precompiled package" begin
    mktempdir() do folder
        write(joinpath(folder, "Holder.jl"), """
            module Holder
            using Briki
            const PLACE, ONES = device("$DEVICE"), Tensor(ones(Float32, 2, 1))
            const MODEL = PLACE(Chain(Dense(2 => 1), Dropout(1)))
            const OPTIMIZER = SGD(set_vars!(MODEL, Float32[1, 2, 3]), 1; momentum = 0.5)
            train!() = step!(OPTIMIZER, MODEL[1], gradient(m -> sum(m(PLACE(ONES))), MODEL[1])[1])
            train!()
            Briki.save_onnx(joinpath(@__DIR__, "model.onnx"), MODEL, PLACE(ONES))
            const IMPORTED = Briki.load_onnx(joinpath(@__DIR__, "model.onnx"))
            end""")
        script = """
            push!(LOAD_PATH, "$folder"); pushfirst!(DEPOT_PATH, "$folder")
            using Briki, Holder
            @assert Base.isprecompiled(Base.identify_package("Holder"))
            println(nograd(() -> only(compile(Holder.MODEL)(Array(Holder.ONES)))), " ", size(rand(Holder.PLACE, 2)))
            Holder.train!()
            println(vector_params(Holder.MODEL))
            Holder.IMPORTED(Holder.ONES)"""
        passed, output = run_julia(`-e $script`)
        @test occursin("3.0 (2,)\nFloat32[-1.5, -0.5, 0.5]\n", output) || error(output)
        @test !passed && occursin("Call load_onnx again", output)
    end
end
