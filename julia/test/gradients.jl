@case "gradients of arrays, tensors and numbers" begin
    a, b = randn(3, 2), randn(3)
    f(a, b) = sum(tanh.(a .* b) .^ 2) + a[2, 1] * maximum(b)
    da, db = gradient(f, on(a), b)
    @test same(da::Tensor, finite_differences(a -> f(a, b), a); rtol = 1e-7) && same(db::Array, finite_differences(b -> f(a, b), b); rtol = 1e-7)
    @test gradient((x, n, unused) -> x^n, 2.0, 3, [1.0]) == (12.0, nothing, [0.0])
    x = parameter([1.0, 2.0]; device = DEVICE)
    @test Array.(gradient((p, q) -> sum(p .* 2q .+ p), x, x)) == ([3, 5], [2, 4]) && Briki.grad(x) === nothing
    (; val, grad) = nograd(() -> withgradient(p -> (sum(abs2, p), "note"), x))
    @test val[1][] == 5 && val[2] == "note" && Array(grad[1]) == [2, 4]
    @test refuses(() -> gradient(p -> only(sum(p)), x), :autograd, "host") && refuses(() -> gradient(p -> 2p, x), :autograd, "one number")
end

@case "gradients of nested arrays have their form" begin
    given = (; w = [1.0, 2.0], rest = (3.0, Dict(:v => [[4.0]]), 2), name = "text")
    found = gradient(p -> sum(p.w .^ p.rest[3]) * p.rest[1] + sum(p.rest[2][:v][1]), given)[1]
    @test found == (; w = [6, 12], rest = (5, Dict(:v => [[1]]), nothing), name = nothing)
    @test refuses(() -> gradient(p -> sum(p.layer(p.w)), (; layer = Dense(2 => 2), w = ones(Float32, 2))), :type, "\"w\"")
end

@case "a value that is read inside gradient cannot drop out of it" begin
    x = on([1.0, 2.0])
    for read in (Float32, only, getindex, sum ∘ Array, t -> Float64[t][1], t -> (zeros(1) .= t)[1], t -> Briki.borrow(sum, t), deepcopy)
        @test refuses(() -> gradient(x -> sum(x) + read(sum(x)), x), :autograd, "detach")
    end
    @test refuses(() -> gradient(m -> sum(m.weight) + sum(vector_params(m)), Dense(1 => 1)), :autograd, "detach")
    logged = []
    function loss(x)
        total = sum(x)
        push!(logged, only(detach(total)), nograd(() -> only(total)), repr(total), total > 2, isnan(total))
        return total + Float32.(total)
    end
    @test Array(gradient(loss, x)[1]) == [2, 2] && logged == [3, 3, "Tensor(3.0)", true, false]
end

@case "second derivatives" begin
    @test gradient(x -> gradient(y -> y^3, x)[1], 2.0) == (12.0,)
    x = parameter([1.0, 2.0]; device = DEVICE)
    backward!(sum(abs2, gradient(y -> sum(y .^ 3), x; create_graph = true)[1]))
    @test Array(Briki.grad(x)) == [36, 288]
end

@case "a model's gradient agrees with finite differences, and with backward!" begin
    model, (x, y) = f64(small_network(BatchNorm(3))), small_batch(Float64)
    loss(m) = logitcrossentropy(m(x), y)
    grads = gradient(loss, model)[1]
    backward!(loss(model))
    @test same(Briki.grad(model[1].weight), Array(grads["0.weight"]))
    @test same(reduce(vcat, vec.(Array.(values(grads)))), finite_differences(w -> loss(set_vars!(model, w))[], vector_params(model)); rtol = 1e-7)
    Briki.requires_grad!(model[1].weight, false)
    @test !haskey(gradient(loss, model)[1], "0.weight")
    zerograd!(model)
    @test Briki.grad(model[1].bias) === nothing
end

@case "backward! accumulates, and nograd notes nothing" begin
    x = parameter([1.0, 2.0]; device = DEVICE)
    y = Briki.retain_grad!(x .^ 2)
    backward!(y, [1.0, 10.0]; retain_graph = true)
    backward!(sum(y))
    @test Array(Briki.grad(x)) == [4, 44] && Array(Briki.grad(y)) == [2, 11]
    @test refuses(() -> backward!(nograd(() -> sum(x))), :autograd) && refuses(() -> backward!(2x), :autograd)
    @test thrown(() -> nograd(() -> error("inside"))) isa ErrorException
    @test Briki.requires_grad(2x)
end

@case "a gradient rule in Julia" begin
    rounded = custom_gradient(x -> round.(x), (dy, y, x) -> dy .* y)
    @test same(gradient(x -> sum(3rounded(x)), on([0.2, 1.7]))[1], [0, 6])
    both = custom_gradient((a, b) -> (a .* b, a + b), ((dp, ds), _, a, b) -> (dp .* b + ds, nothing))
    @test gradient((a, b) -> sum(both(a, b)[1]), [2.0], [5.0]) == ([5.0], [0.0])
    @test thrown(() -> gradient(x -> sum(custom_gradient(copy, (_...) -> sqrt(-1))(x)), on([1.0]))) isa DomainError
    @test refuses(() -> gradient(x -> sum(custom_gradient(copy, (_...) -> 1)(x)), on([1.0])), :autograd, "a tensor or nothing")
end

@case "pullbacks on plain arrays agree with finite differences" begin
    x = randn(5, 4, 2, 2)
    for (f, arguments, options) in ((conv, Any[x, randn(3, 2, 2, 3), randn(3)], (stride = (2, 1), pad = 1)), (maxpool, Any[x, (2, 2)], (;)),
                                    (batchnorm, Any[x, randn(2), nothing], (;)), (groupnorm, Any[x, 1], (;)))
        y, back = Briki.pullback(f, arguments...; options...)
        dy = randn(size(y))
        back(dy) # it serves any number of times
        for (i, found) in enumerate(back(dy))
            along(value) = sum(f(setindex!(copy(arguments), value, i)...; options...) .* dy)
            @test arguments[i] isa Array ? same(found, finite_differences(along, arguments[i]); rtol = 1e-6) : found === nothing
        end
    end
end
