# Goes on from Python's checkpoint for one step, and saves one for Python, for test_programs.py.
using Briki

saved = Briki.load("python.safetensors"; device = "auto", nested = true)
model = Briki.load!(Chain(Dense(3 => 2)) |> f64 |> device("auto"), saved["model"])
optimizer = Briki.load!(Adam(model), saved["optimizer"])
backward!(sum(abs2, model(saved["x"])))
step!(optimizer)
Briki.save("julia.safetensors", (; model, epoch = saved["epoch"] + 1, history = saved["history"]); nested = true)
