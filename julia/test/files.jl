@case "a checkpoint resumes training exactly" begin
    mktempdir() do folder
        path, (x, y) = joinpath(folder, "run.safetensors"), small_batch(Float64)
        fresh() = (made = f64(small_network(BatchNorm(3))); (made, Adam(made, 0.1)))
        train!(model, optimizer) = (zerograd!(optimizer); backward!(logitcrossentropy(model(x), y)); step!(optimizer))
        model, optimizer = fresh()
        train!(model, optimizer)
        Briki.save(path, (; model, optimizer, epoch = 3); metadata = (; note = "première"))
        saved, (twin, resumed) = Briki.load(path; device = DEVICE), fresh()
        Briki.load!(twin, Briki.part(saved, :model))
        Briki.load!(resumed, Briki.part(saved, :optimizer))
        train!(model, optimizer), train!(twin, resumed)
        @test all(same(tensor, Array(Briki.state(model)[name]); rtol = 1e-7) for (name, tensor) in Briki.state(twin))
        @test saved["epoch"][] == 3 && saved.metadata["note"] == "première" && device(saved["model.0.weight"]) == DEVICE
        @test refuses(() -> Briki.part(saved, :net), :argument, "model, optimizer")
    end
end

@case "a file has PyTorch's shapes, which are Julia's sizes reversed" begin
    mktempdir() do folder
        path = joinpath(folder, "dense.safetensors")
        header = """{"weight":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}"""
        write(path, UInt64(sizeof(header)), header, Float32[1, 2, 3, 4, 5, 6])
        layer = Briki.load!(DEVICE(Dense(3 => 2; bias = false)), path)
        @test Array(layer(Float32[1, 10, 100])) == [321, 654] && size(Briki.load(path; device = "meta")["weight"]) == (3, 2)
        Briki.save(path, layer)
        @test occursin(r"\[2, ?3\]", read(path, String)) && read(path)[end-23:end] == reinterpret(UInt8, Float32[1, 2, 3, 4, 5, 6])
    end
end

@case "a file of PyTorch's gives its weights and plain values" begin
    saved = Briki.load(joinpath(@__DIR__, "support", "pytorch.pth"); device = DEVICE)
    model = Briki.load!(DEVICE(Chain(Dense(3 => 2))), Briki.part(saved, :model))
    @test Array(model(Float32[1, 10, 100])) == [331, 674] && Array(saved["transposed"]) == [1 2 3; 4 5 6]
    @test Array(saved["codes"]) == [-128, 127] && saved.metadata["epoch"] == "7" && saved.metadata["names.1"] == "été"
end

@case "bad files and values are errors that lose nothing" begin
    mktempdir() do folder
        path = joinpath(folder, "weights")
        @test refuses(() -> Briki.load(path), :io, path)
        write(path, "PK\3\4", zeros(UInt8, 99))
        @test refuses(() -> Briki.load(path), :format, "zip archive has no directory")
        @test refuses(() -> Briki.save(path, (; note = "text")), :type, "metadata") && refuses(() -> Briki.save(path, [1.0]), :argument, "name")
        @test refuses(() -> Briki.save(path, Dict("a.b" => 1, "a" => (; b = 2))), :argument, "a.b")
        @test refuses(() -> Briki.save(path, (; x = 1); metadata = (; epoch = 1)), :type, "epoch") && filesize(path) == 103
    end
end

@case "a nested checkpoint keeps its containers and plain values" begin
    mktempdir() do folder
        path, model = joinpath(folder, "run.safetensors"), small_network(BatchNorm(3))
        plain = Any[nothing, true, typemin(Int64), 2.0, -Inf, "é\0\"", (1, (0.1,)), Any[], Dict(3 => "three", (1, "a") => 4)]
        Briki.save(path, (; model, optimizer = Adam(model, 0.25), plain, array = [1 2; 3 4]); nested = true)
        saved, twin = Briki.load(path; device = DEVICE, nested = true), small_network(BatchNorm(3))
        @test saved["plain"] == plain && typeof.(saved["plain"][1:6]) == typeof.(plain[1:6])
        @test Array(saved["array"]) == [1 2; 3 4] && device(saved["array"]) == DEVICE
        @test same(vector_params(Briki.load!(twin, saved["model"])), Array(vector_params(model)))
        @test Briki.state(Briki.load!(Adam(twin), saved["optimizer"]))["param_groups.0.lr"][] == 0.25
        @test haskey(Briki.load(path), "model.0.weight")
        circle = Any[]
        @test refuses(() -> Briki.save(path, push!(circle, circle); nested = true), :argument, "holds itself")
        @test refuses(() -> Briki.save(path, Dict(Any[1] => 2); nested = true), :type, "key")
        @test refuses(() -> Briki.save(path, typemax(UInt64); nested = true), :argument, "Int64")
        @test Briki.load(joinpath(@__DIR__, "support", "pytorch.pth"); nested = true)["epoch"] === 7
    end
end
