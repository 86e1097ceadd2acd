"The most bytes that were in use during `steps` calls of `f`, beyond those in use before."
function growth(f, steps)
    Briki.trim!(DEVICE)
    Briki.reset_peak!(DEVICE)
    before = Briki.memory(DEVICE).in_use
    foreach(_ -> f(), 1:steps)
    return Briki.memory(DEVICE).peak - before
end

@case "a loop holds steady memory without a call to the collector" begin
    x = parameter(ones(Float32, 1 << 20); device = DEVICE)
    optimizer = SGD(x, 0)
    step() = (zerograd!(optimizer); backward!(sum(relu(2x + x))); step!(optimizer)) # which leaves 12 MB of dead tensors
    @test 12 << 20 < growth(step, 200) < 256 << 20
    recent = Tensor[] # these outlive young collections
    @test growth(() -> (push!(recent, 2detach(x)); length(recent) > 10 && popfirst!(recent)), 300) < 400 << 20
end

@case "running out of memory collects, and then is an error" begin
    collections = Base.gc_num().full_sweep
    @test refuses(() -> similar(on([1.0]), 1 << 46), :memory) && Base.gc_num().full_sweep > collections
    @test Array(2on([1.0])) == [2]
end

@case "a new task starts with the default modes" begin
    @test nograd(() -> (Briki.mode(:grad), fetch(Threads.@spawn Briki.mode(:grad)))) == (0, 1)
    @test refuses(() -> Briki.mode!(:turbo, 1), :argument, "tf32")
end

@case "a task can have its own number of threads" begin
    x = rand(300, 300)
    Briki.withmode(:threads, 1) do
        @test (Briki.mode(:threads), fetch(Threads.@spawn Briki.mode(:threads))) == (1, 0)
        @test Array(on(x) * on(x)) ≈ x * x
    end
    @test Briki.mode(:threads) == 0
    @test refuses(() -> Briki.mode!(:threads, 1000), :argument, "from 1 to 256")
end

@case "threads train, share a model and collect at once" begin
    passed, output = run_julia(`--threads=4 -O0 $(joinpath(@__DIR__, "support", "threads.jl"))`)
    @test (passed, output) == (true, "8 tasks agree\n")
end

@case "a missing or older library is an error with the cure" begin
    passed, output = run_julia(`-e "using Briki"`; BRIKI_LIBRARY = "/nowhere/libbriki.so")
    @test !passed && occursin("/nowhere/libbriki.so", output) && occursin("./dev build", output)
    Sys.which("cc") === nothing || mktempdir() do folder
        old = joinpath(folder, "libold.so")
        run(pipeline(`cc -shared -fPIC -xc - -o $old`; stdin = IOBuffer("int bk_abi_version(void) { return 0; }")))
        passed, output = run_julia(`-e "using Briki"`; BRIKI_LIBRARY = old)
        @test !passed && occursin("serves ABI version 0", output)
    end
end
