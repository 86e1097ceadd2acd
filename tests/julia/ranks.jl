# One of two ranks, for test_programs.py.
using Briki

(; rank, size) = Briki.world()
Briki.seed!(rank)
network(sync) = Chain(Dense(3 => 4), BatchNorm(4, tanh; sync), Dense(4 => 2)) |> f64 |> Briki.local_device(only(ARGS))
replica = Briki.Replica(network(true))
alone = Briki.load!(network(false), Briki.state(replica))
x, y, share = reshape(sin.(1.0:24.0), 3, 8), [1, 2, 2, 1, 1, 1, 2, 2], 4rank+1:4rank+4

function trainer(model)
    optimizer = SGD(model, 0.5)
    return (x, y) -> (zerograd!(optimizer); backward!(logitcrossentropy(model(x), y)); step!(optimizer))
end

together!, alone! = compile(trainer(replica)), trainer(alone)
for _ in 1:4
    together!(x[:, share], y[share])
    alone!(x, y)
end
@assert size == 2 && only(Briki.call("all_reduce", [rank + 1.0])) == 3
@assert maximum(abs, vector_params(replica) - vector_params(alone)) < 1e-10
println("passed")
