function trainer(model)
    optimizer = SGD(model, 0.1; momentum = 0.9)
    return function (x, y)
        zerograd!(optimizer)
        loss = logitcrossentropy(model(x), y) + 0.01 * sum(abs2, model[1].weight .- ones(3))
        backward!(loss)
        step!(optimizer)
        return loss
    end
end

verdict(compiled) = split(string(Briki.explain(compiled)), '\n')[2]
is_skipped(compiled) = verdict(compiled) == "host code: skipped"
capture_count(compiled) = parse(Int, match(r"captured (\d+)", string(Briki.explain(compiled)))[1])

"Calls often enough for the Julia code to be skipped, if it ever is."
settled(compiled, arguments...; options...) = last([compiled(arguments...; options...) for _ in 1:4])

@case "a compiled step trains as the eager one does, and skips its Julia code" begin
    model = f64(small_network(BatchNorm(3, relu)))
    twin = deepcopy(model)
    eager, compiled = trainer(twin), compile(trainer(model))
    for _ in 1:8
        batch = small_batch(Float64)
        @test same(compiled(batch...), eager(batch...)[]; rtol = 1e-9)
        GC.gc(false)
    end
    @test same(vector_params(model), vector_params(twin); rtol = 1e-9) && same(model[2].running_var, Array(twin[2].running_var))
    @test is_skipped(compiled) && compiled.skips >= 5
    @test capture_count(compiled) <= 2 # the second finds the optimizer's state in place
    @test occursin("conv", string(Briki.explain(compiled)))
    @test refuses(() -> only(compiled(small_batch(Float64)[1], zeros(Int, 8))), :index)
end

@case "a step that is written with gradient compiles too" begin
    model, (x, y) = small_network(), small_batch()
    optimizer = Adam(model, 0.05)
    train! = compile() do x, y
        loss, (grads,) = withgradient(m -> logitcrossentropy(m(x), y), model)
        step!(optimizer, model, grads)
        loss
    end
    losses = [train!(x, y) for _ in 1:30]
    @test losses[end] < losses[1] / 2 && is_skipped(train!)
end

@case "other sizes, values and modes are followed" begin
    factor = Ref(1)
    body(parts, scale; shift = 0) = (sum = factor[] * scale * (parts[1] + parts[2]) .+ shift, each = [parts[2] .+ 0, 2parts[1]], note = :done)
    f = compile(body; device = DEVICE)
    first_result = settled(f, [[1.0], [2.0]], 2)
    @test Array(f([[3.0], [4.0]], 2).sum) == [14] && is_skipped(f)
    @test Array(first_result.sum) == [6] && Array.(first_result.each) == [[2], [2]] && first_result.note === :done
    @test Array(f([[3.0], [4.0]], 3).sum) == [21] && Array(f([[3.0], [4.0]], 3; shift = 1).sum) == [22]
    @test Array(f([ones(2), ones(2)], 2).sum) == [4, 4]
    factor[] = 10
    @test Array(f([[1.0], [2.0]], 2).sum) == [60]
    Briki.recapture!()
    @test Array(f([[1.0], [2.0]], 2).sum) == [60]
    dropout = compile(DEVICE(Dropout(0.5)))
    @test Array(settled(dropout, ones(99))) != Array(dropout(ones(99))) && is_skipped(dropout)
    @test Array(testmode!(dropout)(ones(99))) == ones(99)
end

@case "a compiled model has the model's gradient, also inside another" begin
    model, (x, y) = small_network(), small_batch()
    compiled = compile(model)
    expected = Array(gradient(m -> logitcrossentropy(m(x), y), model)[1]["0.weight"])
    for _ in 1:3
        @test same(gradient(m -> logitcrossentropy(m(x), y), compiled)[1]["0.weight"], expected; rtol = 1e-5)
    end
    @test is_skipped(compiled)
    @test same(settled(compile(x -> 2compiled(x)), x), 2Array(model(x)); rtol = 1e-5)
end

@case "random numbers are drawn on each call" begin
    for draw in (() -> randn(Float32, 2), () -> randn(Float32, 2, 1), rand, let own = Xoshiro(1); () -> rand(own); end)
        f = compile(z -> z .+ draw())
        @test settled(f, zeros(Float32, 2)) != f(zeros(Float32, 2)) && !is_skipped(f)
    end
    f = compile(z -> z .+ randn(Float32, 2))
    Random.seed!(5)
    drawn = [Array(f(zeros(Float32, 2))) for _ in 1:4]
    Random.seed!(5)
    @test drawn == [randn(Float32, 2) for _ in 1:4]
    @test occursin(r"^host code: runs, because compile.jl:\d+ uses `randn`, which draws", verdict(f))
    f = compile(z -> z .+ randn(device(z), 2); device = DEVICE)
    @test settled(f, zeros(Float32, 2)) != f(zeros(Float32, 2)) && is_skipped(f)
end

mutable struct Settings
    gain::Float64
end

struct Scaled
    settings::Settings
end
(scaled::Scaled)(x; power = 1) = x .* scaled.settings.gain^power
Base.show(io::IO, ::Scaled) = print(io, "Scaled()")

global_gain = 1.0
global_calls = 0
const GAINS = [1.0]
through_global(x) = x .* global_gain

@case "a skipped call sees each change to what its code can read" begin
    vector, matrix, box, table, settings = [1.0], ones(1, 1), 1.0, Dict(:gain => 1.0), Settings(1.0)
    tensors, chain, scaled = [on([1.0])], Chain(identity), Scaled(Settings(1.0))
    given_table, given_settings = Dict("gain" => 1.0), Settings(1.0)
    for (body, extra, change) in ((x -> x .* vector, (), () -> vector[1] = 3), (x -> x .* matrix, (), () -> matrix[1] = 3),
                                  (x -> x .* box, (), () -> box = 3.0), (x -> x .* table[:gain], (), () -> table[:gain] = 3),
                                  (x -> x .* settings.gain, (), () -> settings.gain = 3),
                                  (x -> x .* tensors[end], (), () -> push!(tensors, on([3.0]))),
                                  (x -> chain(x) .+ 0, (), () -> push!(chain.layers, x -> 3x)),
                                  (x -> scaled(x; power = 1), (), () -> scaled.settings.gain = 3),
                                  (x -> map(through_global, (x,))[1], (), () -> global global_gain = 3.0),
                                  (x -> x .* BrikiTests.GAINS[1], (), () -> GAINS[1] = 3),
                                  ((x, options) -> x .* options["gain"], (given_table,), () -> given_table["gain"] = 3),
                                  ((x, options) -> x .* options.gain, (given_settings,), () -> given_settings.gain = 3))
        f = compile(body; device = DEVICE)
        @test only(settled(f, [2.0], extra...)) == 2 && is_skipped(f)
        change()
        @test only(f([2.0], extra...)) == 6 && only(settled(f, [2.0], extra...)) == 6 && is_skipped(f)
    end
end

module Unrelated
struct Part end
Base.vcat(parts::Part...) = println("never")
Base.:*(::Part, other) = println("never")
end

@enum Phase warming steady

@case "other packages' methods and an enum do not keep the code running" begin
    phase = Ref(warming)
    f = compile(x -> phase[] == warming ? vcat(x, 2 * x) : [x; x]; device = DEVICE)
    @test Array(settled(f, [1.0])) == [1, 2] && is_skipped(f)
    phase[] = steady
    @test Array(f([1.0])) == [1, 1]
end

redefined(x) = 2x

@case "a method that is defined again takes effect" begin
    f = compile(x -> redefined(x); device = DEVICE)
    @test only(settled(f, [1.0])) == 2 && is_skipped(f)
    @eval redefined(x) = (global global_calls += 1; 3x)
    @test only(invokelatest(settled, f, [1.0])) == 3 && occursin("`global_calls`, which the call assigns", verdict(f))
    @eval redefined(x) = 4x
    @test only(invokelatest(settled, f, [1.0])) == 4 && is_skipped(f)
end

const HIDDEN = Ref(0)
hidden() = (HIDDEN[] += 1)

struct ByProperty end
Base.getproperty(::ByProperty, ::Symbol) = hidden()
struct ByIteration end
Base.iterate(::ByIteration, done = false) = done ? nothing : (hidden(), true)
struct ByConstructor
    value::Int
end
ByConstructor() = ByConstructor(hidden())
abstract type AbstractCounter end
struct BySupertype <: AbstractCounter end
(::AbstractCounter)(; step = hidden()) = step
@generated by_generation() = :(hidden())
through_module(home) = home.hidden()

@case "effects are found however the code reaches them" begin
    property, iteration, example, counter = ByProperty(), ByIteration(), ByConstructor(0), BySupertype()
    for effect in (hidden, () -> property.count, () -> first(iteration), () -> ByConstructor().value, () -> typeof(example)().value,
                   () -> counter(), by_generation, () -> through_module(BrikiTests), () -> fetch(@async hidden()),
                   () -> (try error("no") catch; hidden() end), () -> Core.eval(BrikiTests, :(hidden())),
                   () -> getfield(BrikiTests, :HIDDEN)[] += 1)
        HIDDEN[] = 0
        f = compile(x -> x .* effect(); device = DEVICE)
        @test [only(f([1.0])) for _ in 1:5] == 1:5 && !is_skipped(f)
    end
    for (read, change) in ((() -> parse(Int, ENV["BRIKI_TEST_GAIN"]), () -> ENV["BRIKI_TEST_GAIN"] = "3"),
                           (() -> task_local_storage(:gain), () -> task_local_storage(:gain, 3)))
        ENV["BRIKI_TEST_GAIN"] = task_local_storage(:gain, 1)
        f = compile(x -> x .* read(); device = DEVICE)
        @test only(settled(f, [1.0])) == 1
        change()
        @test only(f([1.0])) == 3
    end
    delete!(ENV, "BRIKI_TEST_GAIN")
end

@case "what a function keeps, returns and writes is as in an eager call" begin
    kept, last_input = Tensor[], Ref{Any}()
    f = compile(x -> (push!(kept, 2x); last_input[] = x; 3x); device = DEVICE)
    @test [only(f([Float64(i)])) for i in 1:4] == 3:3:12 && only.(kept) == 2:2:8 && only(last_input[]) == 4
    f = compile(x -> (Array(2x), Dict(1 => 3x), () -> 4x, x); device = DEVICE)
    x = on([1.0])
    array, table, later, same_x = settled(f, x)
    @test array == [2] && only(table[1]) == 3 && only(later()) == 4 && same_x === x
    f = compile((total, x) -> (total .+= x; nothing); device = DEVICE)
    for total in (zeros(2), zeros(2, 1))
        settled(f, total, [1.0, 2.0])
        @test vec(total) == [4, 8] && is_skipped(f)
    end
    f = compile((x, numbers, arrays, tensors) -> (push!(numbers, only(x)); push!(arrays, Array(x)); push!(tensors, 2x); nothing))
    logs = (Float64[], Vector{Float64}[], Tensor[])
    foreach(i -> f([Float64(i)], logs...), 1:3)
    @test logs[1] == 1:3 && logs[2] == [[1], [2], [3]] && only.(logs[3]) == 2:2:6
    queue = [[1.0], [2.0], [3.0]]
    f = compile(queue -> 2popfirst!(queue))
    @test only(f(queue)) == 2 && only(f(queue)) == 4 && queue == [[3]]
end

@case "an array that changes during a call is read as it was" begin
    outside = ones(1, 1)
    shared = Tensor(outside)
    inner(x) = (own = ones(1, 1); t = Tensor(own); before = x + t; own[1] = 5; before + t)
    outer(x) = (before = x + shared; outside[1] = 5; after = before + shared; outside[1] = 1; after + shared - shared)
    for body in (inner, outer)
        f = compile(body; device = "cpu")
        @test [only(f(fill(Float64(i), 1, 1))) for i in 1:4] == 7:10
    end
end

@case "values can be read, waited for and used by other tasks" begin
    f = compile(x -> sum(x) > 0 ? 2x : -x; device = DEVICE)
    @test [only(f([x])) for x in (1.0, 2.0, -1.0, 3.0, -4.0)] == [2, 4, 1, 6, 4] && occursin("reads a tensor's values", verdict(f))
    @test only(settled(compile(x -> (y = 2x; fetch(@async only(y .+ 1)) * y); device = DEVICE), [1.0])) == 6
    waiting = compile(x -> (y = 2x; Briki.synchronize(DEVICE); y .+ 1); device = DEVICE)
    @test only(settled(waiting, [1.0])) == 3 && !is_skipped(waiting)
    total = on([0.0]) .+ 0 # the library's own memory, as on any device but the CPU
    sharing = compile(x -> (y = total .* x; wait(Threads.@spawn total .+= 1); y + total))
    @test [only(sharing([2.0])) for _ in 1:4] == 1:3:10
end

@case "an exception leaves what an eager call would" begin
    total, kept, fails = on([0.0]), Tensor[], Ref(true)
    f = compile(x -> (total .+= x; push!(kept, 2x); fails[] ? sqrt(-1) : 3x))
    @test thrown(() -> f([1.0])) isa DomainError && only(total) == 1 && only(kept[1]) == 2
    fails[] = false
    @test only(f([1.0])) == 3 && only(total) == 2
end

warm_up!(state) = adjust!(state.optimizer, length(state.losses) / 1000)

"A training step that reads, writes and draws much host state, and that state."
function busy_step(model)
    optimizer = SGD(model, 0.1; momentum = 0.9)
    state = (count = Ref(0), options = Dict(:mixup => false, :accumulate => false, :log => false), callback = Ref{Any}(identity),
             settings = Settings(1.0), weights = ones(8), losses = Float64[], features = Tensor[], optimizer)
    return state, function (x, y)
        state.options[:mixup] && (x = x .* rand())
        state.callback[](state)
        scores = model(x)
        loss = state.settings.gain * sum(logitcrossentropy(scores, y; reduction = :none) .* state.weights) / 8
        backward!(loss)
        if !state.options[:accumulate] || (state.count[] += 1) % 3 == 0
            step!(optimizer)
            zerograd!(optimizer)
        end
        state.options[:log] && (push!(state.losses, Float64(loss)); push!(state.features, detach(scores)))
        return loss
    end
end

@case "compiled equals eager while host state changes at random" begin
    model = f64(small_network(BatchNorm(3, relu)))
    twin = deepcopy(model)
    (state, body), (twin_state, eager) = busy_step(model), busy_step(twin)
    compiled, rng = compile(body), Xoshiro(14)
    changes = [[(s, m, r) -> s.options[name] = !s.options[name] && r < 0.7 for name in (:mixup, :accumulate, :log)]
               (s, m, r) -> s.callback[] = r < 0.3 ? warm_up! : identity
               (s, m, r) -> s.settings.gain = r; (s, m, r) -> s.weights[3] = r; (s, m, r) -> adjust!(s.optimizer, r / 10)
               (s, m, r) -> testmode!(m, r < 0.5); (s, m, r) -> Briki.requires_grad!(m[1].weight, r < 0.5)]
    agrees = true
    for _ in 1:80
        change, r = rand(rng, changes), rand(rng)
        change(state, model, r), change(twin_state, twin, r)
        for _ in 1:rand(rng, 1:5)
            while !Briki.may_survey(compiled) end # so that each state is surveyed
            batch, seed = small_batch(Float64), rand(rng, UInt)
            expected, next_draw = (Random.seed!(seed); eager(batch...)[]), rand()
            Random.seed!(seed)
            agrees &= same(compiled(batch...), expected; rtol = 1e-7) && rand() == next_draw
        end
    end
    @test agrees && same(vector_params(model), vector_params(twin); rtol = 1e-7)
    @test compiled.skips > 10
    @test state.count[] == twin_state.count[] > 0 && !isempty(state.losses) && state.losses ≈ twin_state.losses
    @test all(same(a, Array(b); rtol = 1e-7) for (a, b) in zip(state.features, twin_state.features))
end

"The traffic and the description of each kernel in the plan that ran last."
function kernels(compiled)
    lines = split(split(string(Briki.explain(compiled)), "plan for")[2], '\n')
    return String[found[1] for found in match.(r"\d% \w+ +(.*)", lines) if found !== nothing]
end

@case "dead temporaries are not stored, whenever collections come" begin
    body(x, between) = (y = exp.(x) .+ 1; between(); sum(tanh.(y .* 2 .- x)))
    x = on(rand(Float32, 1 << 17))
    pure, busy = compile(x -> body(x, () -> nothing)), compile(x -> body(x, () -> rand() < 0.5 && GC.gc(false)))
    @test all(same(busy(x), pure(x)[]; rtol = 1e-5) for _ in 1:12)
    @test is_skipped(pure) && !is_skipped(busy) && capture_count(busy) <= 2
    @test kernels(busy) == kernels(pure) && 1 <= length(kernels(pure)) <= 2
    step, batch, calls = trainer(small_network(BatchNorm(3, relu))), small_batch(), Ref(0)
    pure, counting = compile(step), compile((x, y) -> (calls[] += 1; step(x, y)))
    foreach(_ -> (pure(batch...); counting(batch...)), 1:12)
    @test kernels(counting) == kernels(pure) && calls[] == 12
end

@case "a number that changes with each call costs no capture" begin
    x, f, drawing = on([1.0, 2.0]), compile((x, k) -> x .* k .+ k^2), compile(x -> (k = rand(); (x .* k, k)))
    @test all(same(f(x, k), [1, 2] .* k .+ k^2) for k in 0.1:0.07:4) && capture_count(f) <= 2
    @test all(((y, k),) -> same(y, [k, 2k]), drawing(x) for _ in 1:50) && capture_count(drawing) == 1
end

@case "a step over arrays that it closes over is skipped, and follows them" begin
    model, (x, y) = f64(small_network()), small_batch(Float64)
    twin = deepcopy(model)
    eager, step = trainer(twin), trainer(model)
    compiled = compile(() -> step(x, y))
    for _ in 1:3
        @test all(same(compiled(), eager(x, y)[]) for _ in 1:4) && is_skipped(compiled)
        x .*= 2
        reverse!(y)
    end
end

@case "a gradient rule from before the call runs each time, and keeps what it makes" begin
    kept, weight = Tensor[], parameter([1.0]; device = DEVICE)
    hook, f = custom_gradient(copy, (dy, _...) -> (push!(kept, 2dy); dy)), compile(loss -> backward!(loss))
    foreach(i -> f(sum(i * hook(weight))), 1:4)
    @test only.(kept) == 2:2:8 && only(Briki.grad(weight)) == 10
end

@case "explain names the line" begin
    calls, shared = Ref(0), ones(1, 1)
    for (line, body, words) in ((@__LINE__, x -> x .* (calls[] += 1), "uses `calls`, which the call changes"),
                                (@__LINE__, x -> x .* time(), "uses `time`, which is not known to be pure"),
                                (@__LINE__, x -> x .* Float32(sum(x)), "reads a tensor's values"),
                                (@__LINE__, x -> x .* Tensor(shared), "shares the memory of an array"),
                                (@__LINE__, x -> Dict(1 => 2x), "returns a value of type Dict"))
        f = compile(body; device = "cpu")
        f([1.0])
        @test occursin("compile.jl:$line $words", verdict(f)) || error(verdict(f))
    end
end
