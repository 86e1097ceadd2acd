if found("Statistics", "Statistics")
    @case "Statistics" begin
        a = randn(3, 4)
        @test same(Statistics.mean(on(a); dims = 1), Statistics.mean(a; dims = 1)) && same(Statistics.mean(abs, on(a)), average(abs.(a)))
        @test same(Statistics.std(on(a); corrected = false), Statistics.std(a; corrected = false))
    end
end

if found("ChainRulesCore", "ChainRulesCore")
    @case "ChainRulesCore" begin
        x, w = randn(5, 4, 2, 2), randn(3, 2, 2, 3)
        y, back = ChainRulesCore.rrule(conv, x, w, nothing; stride = (2, 1))
        own, dx, dw, dbias = back(ChainRulesCore.Thunk(() -> 2y))
        @test own === dbias === ChainRulesCore.NoTangent() && back(ChainRulesCore.ZeroTangent())[2] isa ChainRulesCore.ZeroTangent
        @test same(dw, finite_differences(w -> sum(abs2, reference_conv(x, w; stride = (2, 1))), w); rtol = 1e-5)
        @test back(ChainRulesCore.Thunk(() -> ChainRulesCore.Thunk(() -> 2y)))[3] == dw
        q, k = randn(4, 3, 2), randn(4, 5, 2)
        y, back = ChainRulesCore.rrule(Briki.attention, q, k, k; nheads = 2)
        @test same(back(2y)[2], finite_differences(q -> sum(abs2, Briki.attention(q, k, k; nheads = 2)), q); rtol = 1e-5)
    end
end

if found("Zygote", "Zygote")
    @case "Zygote" begin
        x, w, scale = randn(6, 5, 2, 3), randn(3, 2, 2, 3), randn(3)
        loss(x, w, scale) = sum(abs2, maxpool(softplus.(batchnorm(conv(x, w; pad = 1), scale)), (2, 2))) + sum(meanpool(x, 2))
        dx, dw, dscale = Zygote.gradient(loss, x, w, scale)
        @test same(dx, finite_differences(x -> loss(x, w, scale), x); rtol = 1e-5)
        @test same(dw, finite_differences(w -> loss(x, w, scale), w); rtol = 1e-5)
        @test same(dscale, finite_differences(scale -> loss(x, w, scale), scale); rtol = 1e-5)
    end

    @case "an accelerated model takes a gradient that is a thunk of a thunk" begin
        x, Thunk = randn(3, 2), Zygote.ChainRulesCore.Thunk
        fast = Briki.accelerate(x -> x .* x; device = DEVICE)
        _, (_, dx) = zygote_results(Zygote, fast, x; seed = y -> Thunk(() -> Thunk(() -> ones(3, 2))))
        @test same(dx, 2x) && runs_whole(fast)
    end
end

if found("MLUtils", "MLUtils")
    @case "MLUtils" begin
        x, y = randn(3, 2, 5), [1, 2, 3, 4, 5]
        for options in ((;), (; collate = true))
            found, expected = (MLUtils.DataLoader(data; batchsize = 2, options...) for data in ((on(x), on(y)), (x, y)))
            @test length(found) == 3 && all(same(a[1], b[1]) && same(a[2], b[2]) for (a, b) in zip(found, expected))
        end
        images, labels = first(MLUtils.DataLoader((on(x), y); batchsize = 3, shuffle = true))
        @test same(images, x[:, :, labels]) && MLUtils.numobs(on(x)) == 5
    end
end

if found("NLPModels", "NLPModels")
    @case "NLPModels" begin
        nlp = BrikiNLPModel(f64(small_network()), [small_batch(Float64)], [small_batch(Float64)])
        w, v = nlp.meta.x0, randn(60)
        @test nlp isa BrikiNLPModel && nlp isa NLPModels.AbstractNLPModel{Float64,Vector{Float64}}
        @test nlp.meta.hprod_available && !nlp.meta.hess_available
        @test NLPModels.objgrad(nlp, w) == (NLPModels.obj(nlp, w), NLPModels.grad(nlp, w))
        product = NLPModels.hprod(nlp, w, v; obj_weight = 2.0)
        @test (NLPModels.neval_obj(nlp), NLPModels.neval_grad(nlp), NLPModels.neval_hprod(nlp)) == (2, 2, 1)
        @test same(NLPModels.grad(nlp, w), finite_differences(w -> NLPModels.obj(nlp, w), w); rtol = 1e-7)
        @test same(product, (NLPModels.grad(nlp, w + 1e-6v) - NLPModels.grad(nlp, w - 1e-6v)) / 1e-6; rtol = 1e-6)
        @test !minibatch_next_train!(nlp) && vector_params(set_vars!(nlp, v)) == v
    end
end

if found("JSOSolvers", "JSOSolvers", "NLPModels")
    @case "JSOSolvers" begin
        batch = small_batch(Float32, 24)
        for solver in (JSOSolvers.lbfgs, JSOSolvers.trunk)
            nlp = BrikiNLPModel(small_network(), [batch], [batch])
            before, stats = NLPModels.obj(nlp, nlp.meta.x0), solver(nlp; max_iter = 50, max_time = 600.0)
            println("# $solver: loss $before to $(stats.objective) in $(stats.iter) iterations")
            @test stats.objective < before / 10 && accuracy(set_vars!(nlp, stats.solution)) == 1
        end
        bounded = BrikiNLPModel(small_network(), [batch]; lvar = -0.5, uvar = 0.5)
        @test maximum(abs, JSOSolvers.tron(bounded; max_iter = 20, max_time = 600.0).solution) == 0.5
        x = reshape(collect(range(-1, 1, 20)), 1, :)
        for (solver, bounds) in (JSOSolvers.trunk => (;), JSOSolvers.tron => (; lvar = -3, uvar = 3))
            nls = BrikiNLSModel(DEVICE(f64(Chain(Dense(1 => 6, tanh), Dense(6 => 1)))), [(x, sin.(3x))]; bounds...)
            stats = solver(nls; max_iter = 60, max_time = 600.0)
            println("# Gauss-Newton by $solver: loss $(NLPModels.obj(nls, nls.meta.x0)) to $(stats.objective) in $(stats.iter) iterations")
            @test nls isa BrikiNLSModel && stats.objective < 1e-2 && NLPModels.neval_jprod_residual(nls) > 0
        end
    end
end

if found("Aqua", "Aqua")
    @case "Aqua" begin
        @test thrown(() -> Aqua.test_all(Briki; persistent_tasks = false)) === nothing # that check needs a registry
    end
end
