function scaled!(x::Ptr{Float64}, y::Ptr{Float64}, count::Int64, factor::Float64)
    foreach(i -> unsafe_store!(y, factor * unsafe_load(x, i), i), 1:count)
    return nothing
end

@case "a C function becomes an op with a gradient" begin
    op, kernel = Briki.ForeignOp("scaled(x[...], factor = 2.0) -> y[...]"), @cfunction(scaled!, Cvoid, (Ptr{Float64}, Ptr{Float64}, Int64, Float64))
    Briki.add_kernel!(op, kernel, "void f(const double *x, double *y, int64_t count = x_count, double factor)")
    Briki.add_kernel!(op, kernel, "void f(const double *grad_y, double *grad_x, int64_t count = x_count, double factor)")
    x = randn(2, 3)
    @test same(op(x), 2x) && same(compile(OpLayer("scaled"; factor = 5))(x), 5x)
    @test same(gradient(x -> sum(abs2, op(x; factor = 3)), x)[1], 18x)
    @test refuses(() -> Briki.add_kernel!(op, Briki.libbriki, "void absent(void)"), :argument, "absent")
    @test refuses(() -> Briki.ForeignOp("broken(x"), :argument)
end

@case "without a launcher a replica is the model" begin
    model, (x, y) = small_network(), small_batch()
    replica = Briki.Replica(model)
    @test Briki.world() == (rank = 0, size = 1, local_rank = 0, local_size = 1) && Briki.local_device("cpu") == device("cpu")
    Briki.nosync(() -> backward!(logitcrossentropy(replica(x), y)), replica)
    backward!(logitcrossentropy(replica(x), y))
    @test same(Briki.grad(model[1].bias), 2Array(gradient(m -> logitcrossentropy(m(x), y), model)[1]["0.bias"]); rtol = 1e-5)
    @test keys(Briki.state(replica)) == keys(Briki.state(model))
end
