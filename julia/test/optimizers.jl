function descend!(optimizer, x, steps = 1)
    for _ in 1:steps
        zerograd!(optimizer)
        backward!(sum(abs2, x) / 2)
        step!(optimizer)
    end
    return Array(x)
end
start() = parameter([1.0, -2.0]; device = DEVICE)

@case "each optimizer takes the steps of its formula" begin
    x = start()
    @test same(descend!(SGD(x, 0.1; momentum = 0.5), x, 2), [1, -2] * (0.9 - 0.1 * (0.5 + 0.9)))
    x = start()
    @test same(descend!(Adam(x, 0.1), x), [0.9, -1.9]; rtol = 1e-7)
    x = start()
    @test same(descend!(AdamW(x, 0.1; weight_decay = 1), x), [0.8, -1.7]; rtol = 1e-7)
    x = start()
    @test same(descend!(RMSProp(x; lr = 0.1, alpha = 0.75), x), [0.8, -1.8]; rtol = 1e-7)
    @test refuses(() -> Adam(x, -1), :argument, "lr") && refuses(() -> SGD(x; betas = (0.1, 0.2)), :argument, "betas")
end

@case "a step from the result of gradient" begin
    model = (; x = start())
    step!(SGD(model, 0.25), model, gradient(m -> sum(abs2, m.x), model)[1])
    @test Array(model.x) == [0.5, -1] && Briki.grad(model.x) === nothing
end

@case "another model's optimizer is refused" begin
    model = (; a = start(), b = start())
    twin, slopes = deepcopy(model), gradient(m -> sum(m.a + m.b), model)[1]
    @test refuses(() -> step!(SGD(model, 1), twin, slopes), :argument, "another model")
    @test refuses(() -> step!(SGD(model, 1), (; model.a, twin.b), slopes), :argument, "hold b")
    backward!(sum(twin.a))
    @test refuses(() -> step!(SGD(model, 1)), :autograd, "backward!") && vector_params(model) == vector_params(twin)
    step!(SGD(model.b, 1), model, slopes)
    step!(SGD((model, twin), 1), model, slopes)
    @test vector_params(model) == [0, -3, -1, -4] && Briki.grad(model.a) === nothing
    @test refuses(() -> step!(Adam(1e-3)), :argument, "Adam(model, lr)")
end

@case "groups, adjust! and schedules" begin
    optimizer = Briki.add_group!(Adam(start(), 1.0; betas = (0.5, 0.6)), start(); lr = 2)
    rates() = [Briki.hyperparameter(optimizer, :lr; group) for group in 1:2]
    adjust!(optimizer, 4; group = 2)
    @test rates() == [1, 4] && Briki.hyperparameter(optimizer, :betas, 2) == 0.6
    step!(Schedule(optimizer, :cosine; T_max = 2))
    @test same(rates(), [0.5, 2])
    @test refuses(() -> adjust!(optimizer, 1; group = 0), :argument, "group") && refuses(() -> Schedule(optimizer, :wavy), :argument, "wavy")
end

@case "an optimizer resumes from its state" begin
    x = start()
    optimizer = Adam(x, 0.1)
    y = parameter(descend!(optimizer, x, 3); device = DEVICE)
    resumed = Briki.load!(Adam(y), Briki.state(optimizer))
    @test descend!(resumed, y, 2) == descend!(optimizer, x, 2)
end

@case "clipping, gradient scaling and autocast" begin
    x = parameter(Float32[3, 4]; device = DEVICE)
    optimizer, scaler = SGD(x, 1), GradScaler(init_scale = 8, growth_interval = 1)
    backward!(scaler(sum(abs2, x) / 2))
    @test Array(Briki.grad(x)) == [24, 32]
    Briki.unscale!(scaler, optimizer)
    @test same(Briki.clipnorm!(x, 2.5), 5; rtol = 1e-6)
    Briki.clipvalue!(x, 1.75)
    step!(scaler, optimizer)
    step!(scaler)
    @test same(x, [1.5, 2.25]; rtol = 1e-6) && only(Briki.state(scaler)["scale"]) == 16
    layer = DEVICE(Dense(2 => 2))
    @test eltype(autocast(() -> layer(x))) === Briki.BFloat16 && eltype(autocast(() -> layer(x), Float16)) === Float16
    @test eltype(layer(x)) === Float32
end
