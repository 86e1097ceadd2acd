function trainer(model, runs = Ref(0))
    optimizer = SGD(model, 0.1; momentum = 0.9)
    return function (x, y)
        runs[] += 1
        zerograd!(optimizer)
        loss = logitcrossentropy(model(x), y) + 0.01 * sum(abs2, model[1].weight .- ones(3))
        backward!(loss)
        step!(optimizer)
        return loss
    end
end

@case "a compiled step trains as the eager one does, and its Julia code stops running" begin
    model, runs = small_network(BatchNorm(3, relu)), Ref(0)
    f64(model)
    twin = deepcopy(model)
    eager, compiled = trainer(twin), compile(trainer(model, runs))
    for _ in 1:8
        batch = small_batch(Float64)
        @test same(compiled(batch...), eager(batch...)[]; rtol = 1e-9)
        GC.gc(false)
    end
    @test same(vector_params(model), vector_params(twin); rtol = 1e-9) && same(model[2].running_var, Array(twin[2].running_var))
    @test runs[] <= 2 # the second capture finds the optimizer's state in place
    @test occursin("conv", string(Briki.explain(compiled)))
    @test refuses(() -> only(compiled(small_batch(Float64)[1], zeros(Int, 8))), :index)
end

@case "a step that is written with gradient compiles too" begin
    model, (x, y), runs = small_network(), small_batch(), 0
    optimizer = Adam(model, 0.05)
    train! = compile() do x, y
        runs += 1
        loss, (grads,) = withgradient(m -> logitcrossentropy(m(x), y), model)
        step!(optimizer, model, grads)
        loss
    end
    losses = [train!(x, y) for _ in 1:30]
    @test losses[end] < losses[1] / 2 && runs <= 2
end

@case "other sizes, values and modes capture again" begin
    runs, factor = 0, Ref(1)
    function body(parts, scale; shift = 0)
        runs += 1
        return (sum = factor[] * scale * (parts[1] + parts[2]) .+ shift, each = [parts[2], 2parts[1]], note = :done)
    end
    f = compile(body; device = DEVICE)
    first_result = f([[1.0], [2.0]], 2)
    @test Array(f([[3.0], [4.0]], 2).sum) == [14] && runs == 1
    @test Array(first_result.sum) == [6] && Array.(first_result.each) == [[2], [2]] && first_result.note === :done
    @test Array(f([[3.0], [4.0]], 3).sum) == [21] && Array(f([[3.0], [4.0]], 3; shift = 1).sum) == [22] && runs == 3
    @test Array(f([ones(2), ones(2)], 2).sum) == [4, 4] && runs == 4
    factor[] = 10
    Briki.recapture!()
    @test Array(f([[1.0], [2.0]], 2).sum) == [60]
    dropout = compile(DEVICE(Dropout(0.5)))
    @test Array(dropout(ones(99))) != Array(dropout(ones(99))) && Array(testmode!(dropout)(ones(99))) == ones(99)
end

@case "a compiled model has the model's gradient, also inside another" begin
    model, (x, y) = small_network(), small_batch()
    compiled = compile(model)
    expected = Array(gradient(m -> logitcrossentropy(m(x), y), model)[1]["0.weight"])
    for _ in 1:2
        @test same(gradient(m -> logitcrossentropy(m(x), y), compiled)[1]["0.weight"], expected; rtol = 1e-5)
    end
    @test same(compile(x -> 2compiled(x))(x), 2Array(model(x)); rtol = 1e-5)
end

@case "what a replay cannot do is an error, after which all works" begin
    x, kept = on([1.0]), Tensor[]
    @test refuses(() -> compile(x -> only(x) > 0 ? x : -x)(x), :capture, "host")
    @test refuses(() -> compile(x -> Dict(1 => x))(x), :capture, "Dict")
    @test thrown(() -> compile(x -> 2x * sqrt(-1))(x)) isa DomainError
    @test Array(compile(x -> (push!(kept, 2x); 3x))(x)) == [3]
    @test refuses(() -> Array(kept[1]), :argument, "compiled function")
end
