# Run with several threads. Tasks move between them, and finalizers run on any.
using Briki

place = device(get(ENV, "BRIKI_DEVICE", "cpu"))
shared = Chain(Conv((3, 3), 1 => 2, relu), flatten, Dense(32 => 3)) |> f64 |> place
predict, x, y = compile(shared), randn(6, 6, 1, 4), [1, 2, 3, 1]
doubled = custom_gradient(z -> 2z, (dy, _...) -> (yield(); 2dy))

function work()
    model = deepcopy(shared)
    optimizer, total = SGD(model, 0.01), 0.0
    for step in 1:40
        zerograd!(optimizer)
        backward!(logitcrossentropy(doubled(model(copy(x))), y))
        step!(optimizer)
        total += only(nograd(() -> (yield(); sum(predict(copy(x))))))
        finalizer(free!, Tensor(copy(x)))
        step % 8 == 0 && GC.gc(false)
    end
    return [vector_params(model); total]
end

alone = work()
results = fetch.([Threads.@spawn work() for _ in 1:8])
println(count(result -> maximum(abs, result - alone) < 1e-9, results), " tasks agree")
