# Against the real Lux, where it can be loaded.

function lux_results(@nospecialize(model), @nospecialize(x), @nospecialize(ps), @nospecialize st)
    (y, after), grads = zygote_results(Zygote, model, x, ps, st; seed = value -> (seed_for(value[1]), nothing))
    return (; y, after, grads = grads[2:3], inferred = first(model(x, ps, Lux.testmode(after))))
end

function follows_lux(@nospecialize(model), @nospecialize(x); whole::Bool = true)
    fast = Briki.accelerate(model; device = DEVICE)
    ps, st = Briki.map_arrays((_, array) -> array .+ 0.3 .* rand(size(array)...), Lux.setup(Xoshiro(1), fast))
    expected = lux_results(model, x, ps, st)
    return all(_ -> agree(lux_results(fast, x, ps, st), expected), 1:2) && (!whole || always_ran_whole(fast))
end

function lux_layers()
    L, image, line, rows = Lux, randn(9, 7, 4, 3), randn(9, 4, 3), randn(5, 3)
    return Pair{Any,Any}[
        L.Dense(5 => 4, tanh) => rows, L.Dense(9 => 2, L.gelu; use_bias = false) => image, L.Scale(5, L.relu) => rows, L.Bilinear(5 => 2) => rows,
        L.Conv((3, 2), 4 => 6, L.relu; stride = (2, 1), pad = (0, 1, 2, 3), dilation = (1, 2), groups = 2) => image,
        L.Conv((4, 2), 4 => 2; pad = L.SamePad(), cross_correlation = true) => image,
        L.ConvTranspose((3, 2), 4 => 6, L.swish; stride = (2, 3), pad = (1, 0, 0, 1), outpad = (1, 0), groups = 2) => image,
        L.MaxPool((3, 2); pad = 1, stride = (2, 1)) => image, L.MeanPool((3, 2)) => image, L.GlobalMaxPool() => image,
        L.GlobalMeanPool() => image, L.AdaptiveMeanPool((4, 3)) => image, L.BatchNorm(4, L.relu; momentum = 0.3f0) => image,
        L.InstanceNorm(4; affine = true, track_stats = true) => image, L.GroupNorm(4, 2, L.swish) => image,
        L.LayerNorm((5,)) => rows, L.LayerNorm((9, 1); dims = 1) => line, L.RMSNorm(5) => rows, L.WeightNorm(L.Dense(5 => 2), (:weight,)) => rows,
        L.Chain(L.Dropout(0.4), L.Dropout(0.2; dims = 3)) => image, L.Upsample(:bilinear; scale = (2, 3)) => image, L.PixelShuffle(2) => image,
        L.Embedding(6 => 3) => [6 1; 2 2; 3 4], L.Recurrence(L.LSTMCell(9 => 2)) => line, L.MultiHeadAttention(9; nheads = 3) => line,
        L.Chain(L.FlattenLayer(), L.SkipConnection(L.Dense(5 => 5), +), L.Parallel(vcat, L.Dense(5 => 2), L.NoOpLayer()), L.softmax) => rows]
end

has_lux = found("Lux", "Lux", "Zygote") # by itself, so that what follows sees Lux's methods
if has_lux
    stop_interpreting()
    for (layer, x) in lux_layers()
        global LAYER, INPUT = layer, x
        @case "Lux's $(first(replace(repr(layer), r"\s+" => " "), 80)) has its value and gradient" begin
            @test follows_lux(LAYER, INPUT)
        end
    end

    @case "what cannot run in Briki stays with Lux" begin
        model = Lux.Chain(Lux.Dense(3 => 4), Lux.BatchNorm(4), Lux.Dropout(0.3), y -> y .* y[1, 1], Lux.SkipConnection(Lux.Dense(4 => 4), (a, b) -> a .* b[2]))
        @test follows_lux(model, randn(3, 5); whole = false)
    end
end
