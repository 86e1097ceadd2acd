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

@case "a size that the file would get wrong far from the example's is refused" begin
    mktempdir() do folder
        save(f) = Briki.save_onnx(joinpath(folder, "model.onnx"), f, ones(Float32, 8, 8); dynamic = (; input = (1 => "w", 2 => "h")))
        @test refuses(() -> save(x -> x[1:min(size(x, 1), 512), :]), :unsupported, "no simple way")
        @test refuses(() -> save(x -> x[1:minimum(size(x)), :]), :unsupported, "no simple way")
    end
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
