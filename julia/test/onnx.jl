@case "a model comes back from ONNX, with a dynamic batch, and trains" begin
    mktempdir() do folder
        path, model, (x, y) = joinpath(folder, "model.onnx"), small_network(BatchNorm(3), Dropout(0.5)), small_batch(Float32, 5)
        model(x)
        Briki.save_onnx(path, model, small_batch()[1]; dynamic = (; input = 4 => "batch"))
        @test Briki.is_training(Briki.core(model[3]))
        expected, loaded = Array(testmode!(model)(x)), Briki.load_onnx(path; device = DEVICE)
        @test same(loaded(x), expected; rtol = 1e-5) && same(compile(Chain(loaded, relu))(x), max.(expected, 0); rtol = 1e-5)
        @test same(Briki.load_onnx(read(path))(x), expected; rtol = 1e-5) && occursin("\"batch\"", Briki.describe_onnx(loaded))
        slopes(m) = Array(gradient(m -> logitcrossentropy(m(x), y), m)[1]["0.weight"])
        @test same(slopes(loaded), slopes(model); rtol = 1e-5)
        @test refuses(() -> loaded(x, x), :argument) && refuses(() -> Briki.load_onnx(read(path)[1:end÷2]), :format)
    end
end

@case "a function of several inputs and outputs goes to ONNX" begin
    mktempdir() do folder
        path, a, b = joinpath(folder, "model.onnx"), randn(Float32, 2, 3), randn(Float32, 2, 3)
        Briki.save_onnx(path, (a, b) -> (total = a + b, scaled = a .* Float32[2, 3]), (; a, b))
        loaded = Briki.load_onnx(path; device = DEVICE)
        total, scaled = loaded(b, a)
        @test same(total, a + b) && same(scaled, b .* Float32[2, 3]) && occursin("\"scaled\"", Briki.describe_onnx(loaded))
        @test refuses(() -> Briki.save_onnx(path, x -> only(sum(x)) * x, a), :unsupported, "host")
        @test refuses(() -> Briki.save_onnx(path, x -> 1, a), :type, "output")
        @test refuses(() -> Briki.save_onnx(path, relu, a; dynamic = (; image = 2 => "batch")), :argument, "image")
        @test same(Briki.load_onnx(path)(a, b)[1], a + b)
    end
end

function exported_matrix_function(f; example = (8, 8))
    mktempdir() do folder
        path = joinpath(folder, "model.onnx")
        Briki.save_onnx(path, f, Tensor(ones(Float32, example); device = DEVICE); dynamic = (; input = (1 => "w", 2 => "h")))
        return Briki.load_onnx(path; device = DEVICE)
    end
end

@case "arithmetic on dynamic sizes is right far from the example's" begin
    for f in (x -> x[1:min(size(x, 1), 512), :], x -> x[1:minimum(size(x)), end:end], x -> x[2:end-1, 1:2:end], x -> x[end, :],
              x -> x[cld(end, 2), 1:size(x, 2)÷3], x -> reshape(x, length(x), 1) ./ Float32(length(x)), x -> vec(x') .* sqrt(size(x, 1)),
              x -> repeat(x, 1, size(x, 1) % 3 + 1), x -> circshift(x, size(x) .÷ 2), x -> x .+ sum(x; dims = 1) ./ size(x, 1),
              x -> vcat(x, fill!(similar(x, mod(-size(x, 1), 256), size(x, 2)), 0)), x -> x[1:round(Int, size(x, 1) * 0.3f0), axes(x, 2)],
              x -> x[1:clamp(size(x, 2) >> 1, 1, size(x, 1)), mod1(size(x, 1), size(x, 2))])
        loaded = exported_matrix_function(f)
        for x in (randn(Float32, size) for size in ((1, 1), (5, 9), (700, 3), (35, 64)))
            @test same(loaded(x), f(x); rtol = 1e-5)
        end
    end
    to_own_size(x) = Upsample(:nearest; size = size(x))(maxpool(reshape(x, size(x)..., 1, 1), (2, 2)))
    x = randn(Float32, 13, 22)
    @test same(exported_matrix_function(to_own_size)(x), Array(to_own_size(Tensor(x; device = DEVICE))))
end

@case "a comparison of a dynamic size is a guard, and pinning one is refused" begin
    loaded, x = exported_matrix_function(x -> size(x, 1) < 10 && iseven(size(x, 2)) ? -x : x), randn(Float32, 9, 30)
    @test same(loaded(x), -x)
    @test refuses(() -> loaded(ones(Float32, 10, 2)), :index, "w < 10 at onnx.jl:")
    @test refuses(() -> loaded(ones(Float32, 2, 3)), :index, "h % 2 == 0")
    @test refuses(() -> exported_matrix_function(x -> x[1:5, :])(ones(Float32, 4, 2)), :index, "exported for sizes")
    @test refuses(() -> exported_matrix_function(x -> sum(x[i, :] for i in 1:size(x, 1))), :unsupported, "at onnx.jl:")
    @test refuses(() -> exported_matrix_function(x -> x .+ ones(Float32, size(x, 1))), :unsupported, "w == 8 at onnx.jl:")
end

@case "a model is quantised, and stays close at another batch size" begin
    mktempdir() do folder
        model, path = testmode!(small_network(BatchNorm(3))), joinpath(folder, "small.onnx")
        batches, x = [small_batch(Float32, 16)[1] for _ in 1:4], small_batch(Float32, 3)[1]
        small, report = Briki.quantize(model, batches; path)
        @test 0 < norm(Array(small(x)) - Array(model(x))) < 0.05 * norm(Array(model(x)))
        @test same(Briki.load_onnx(path; device = DEVICE)(x), Array(small(x))) && !occursin("false", report)
        @test occursin("false", Briki.quantize(model, batches; keep_float = ["0"])[2])
        @test refuses(() -> Briki.quantize(path, batches), :argument, "already")
        @test refuses(() -> Briki.quantize(model, []), :argument, "batch")
    end
end

@case "an ONNX model takes and gives sequences and optionals" begin
    field(number, parts...) = (body = reduce(vcat, Vector{UInt8}.(parts)); UInt8[number << 3 | 2; length(body); body])
    floats = field(1, UInt8[8, 1])
    port(kind, name, type) = field(kind, field(1, name), field(2, type))
    sequence, optional = field(4, field(1, floats)), field(9, field(1, floats))
    node = field(1, field(1, "s"), field(1, "x"), field(2, "y"), field(4, "SequenceInsert"))
    graph = field(7, node, port(11, "s", sequence), port(11, "x", floats), port(11, "o", optional), port(12, "y", sequence),
                  port(12, "o", optional))
    model, a, b = Briki.load_onnx([graph; field(8, UInt8[16, 18])]; device = DEVICE), Float32[1, 2], Float32[3, 4, 5]
    longer, none = model([a], b, nothing)
    @test length(longer) == 2 && same(longer[1], a) && same(longer[2], b) && none === nothing
    @test same(model([], a, b)[2], b) && refuses(() -> model(a, a, a), :type)
    @test same(gradient(x -> sum(model([x], b, nothing)[1][1] .* 3), a)[1], Float32[3, 3])
end
