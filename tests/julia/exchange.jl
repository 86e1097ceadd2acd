# Takes one step from PyTorch's weights and batch, for test_programs.py.
using Briki

given = Briki.load("given.pth"; device = "auto")
model = Chain(Conv((3, 2), 2 => 4, relu; stride = (2, 1), pad = (1, 0)), BatchNorm(4), MaxPool((1, 2)), flatten, Dense(60 => 3))
Briki.load!(model |> f64 |> device("auto"), Briki.part(given, "model"))
loss = logitcrossentropy(model(given["x"]), given["labels"] .+ 1)
backward!(loss)
step!(SGD(model, 0.1))
Briki.save("found.safetensors", (; model, loss, flat = vector_params(model)))
Briki.save_onnx("model.onnx", f32(model), f32(given["x"]); dynamic = (; input = 4 => "batch"))
