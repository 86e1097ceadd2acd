# Prints a model's result with the weights from each of PyTorch's files, for test_programs.py.
using Briki

saved = Briki.load("run.ckpt")
for source in ("zip.pth", "legacy.pth", "module.pt", "index.json", Briki.part(saved, :state_dict))
    model = Chain(Dense(3 => 4, relu), Dense(4 => 2)) |> f64 |> device("auto")
    println(Array(Briki.load!(model, source)([1.0, -2.0, 3.0])))
end
println(saved.metadata["epoch"])
