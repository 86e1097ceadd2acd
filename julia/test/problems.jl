@case "a problem's gradient and Hessian product agree with finite differences" begin
    problem = Briki.Problem(f64(small_network(BatchNorm(3, softplus), Dropout(0.3))), [small_batch(Float64)], [small_batch(Float64)])
    w = vector_params(problem)
    slope(w) = (g = similar(w); Briki.objective!(problem, w, g); g)
    v = randn(length(w))
    @test same(slope(w), finite_differences(w -> Briki.objective(problem, w), w); rtol = 1e-7)
    @test same(Briki.hessian_product!(problem, w, v, similar(w)), (slope(w + 1e-6v) - slope(w - 1e-6v)) / 2e-6; rtol = 1e-6)
    @test refuses(() -> Briki.objective!(problem, w, zeros(2)), :shape, "66 parameters")
    linear = Briki.Problem(DEVICE(Dense(2 => 1)), [(ones(Float32, 2, 1), [1])], [(ones(Float32, 2, 1), [1])]; loss_f = (y, _) -> sum(y))
    @test Briki.hessian_product!(linear, ones(Float32, 3), ones(Float32, 3), ones(Float32, 3)) == zeros(3)
end

@case "evaluations repeat, with batch norm and dropout, and leave the rest alone" begin
    model = small_network(BatchNorm(3), Dropout(0.5))
    problem = Briki.Problem(model, [small_batch()], [small_batch()])
    w, generator = vector_params(problem), Briki.random_state()
    value, statistics = Briki.objective(problem, w), Array(model[2].running_mean)
    @test isnan(Briki.objective(problem, NaN32 * w)) && Array(model[2].running_mean) == statistics != zeros(3)
    @test Briki.objective(problem, w) === value === Briki.objective!(problem, w, similar(w))
    @test Briki.random_state() == generator
    reset_minibatch_train!(problem)
    @test Briki.objective(problem, w) != value # another dropout mask
end

@case "minibatches and accuracy" begin
    model = DEVICE(Chain(Dense(2 => 2; bias = false), Dropout(1)))
    x, w = Float32[1 0; 0 1], Float32[1, 0, 0, 1]
    train = [(x, [k, k]) for k in 1:3]
    problem = Briki.Problem(model, train, [(x, [1, 2]), (x, Bool[1 1; 0 0])]; loss_f = (scores, y) -> sum(scores) + maximum(y))
    current() = Briki.objective(problem, w)
    @test [(minibatch_next_train!(problem), current()) for _ in 1:4] == [(true, 2), (true, 3), (false, 1), (true, 2)]
    reset_minibatch_train!(problem)
    @test current() == 1 && Set((minibatch_random_train!(problem); current()) for _ in 1:60) == Set(1:3)
    @test accuracy(problem) == 0.75 && accuracy(problem; minibatch = true) == 1
    @test minibatch_next_test!(problem) && accuracy(problem; minibatch = true) == 0.5
    reset_minibatch_test!(problem)
    @test accuracy(problem; minibatch = true) == 1 && Array(model(x)) == zeros(2, 2) # still in training
    @test refuses(() -> Briki.Problem(model, [], train), :argument, "no minibatches")
end

@case "a least-squares problem's Jacobian products agree with finite differences" begin
    x, y = first(small_batch(Float64)), randn(3, 8)
    problem = Briki.least_squares(f64(small_network(BatchNorm(3, softplus))), [(x, y), (x[:, :, :, 1:4], y[:, 1:4])])
    w, u = vector_params(problem), randn(24)
    v, residual = randn(length(w)), w -> Briki.residual(problem, w)
    @test Briki.objective(problem, w) ≈ sum(abs2, residual(w)) / 2 && same(residual(w), vec(Array(problem.model(x)) - y))
    @test same(Briki.jacobian_product!(problem, w, v, zeros(24)), (residual(w + 1e-6v) - residual(w - 1e-6v)) / 2e-6; rtol = 1e-6)
    @test same(Briki.transposed_product!(problem, w, u, similar(w)), finite_differences(w -> sum(residual(w) .* u), w); rtol = 1e-6)
    @test Briki.bounds(problem, -1, abs.(v)) == (-ones(66), abs.(v)) && refuses(() -> Briki.bounds(problem, 1, 0), :argument, "lvar = 1.0")
    minibatch_next_train!(problem)
    @test refuses(() -> Briki.residual!(problem, w, u), :shape, "12 residuals")
end
