# Times convolution beside NNlib's, from arrays to arrays. Run it in an environment that has both packages:
#
#     OPENBLAS_NUM_THREADS=1 BRIKI_NUM_THREADS=2 julia --threads 2 tests/bench/nnlib.jl

import Briki, NNlib
using Printf: @printf

const LAPS = 15

# (width and height, channels in, channels out, window, stride, batch)
const LAYERS = [(56, 64, 64, 3, 1, 8), (14, 256, 256, 3, 1, 8), (56, 64, 128, 3, 2, 8), (28, 1, 20, 5, 1, 128),
                (12, 20, 50, 5, 1, 128), (112, 3, 64, 7, 2, 8), (28, 128, 256, 1, 1, 8)]

"The median milliseconds of each function. They take turns, so that noise meets all alike."
function race(functions...)
    seconds = [@elapsed(f()) for f in functions, _ in 1:LAPS]
    return [1000 * sort(times)[(LAPS+1)÷2] for times in eachrow(seconds)]
end

function compare(extent::Int, inputs::Int, outputs::Int, window::Int, stride::Int, batch::Int)
    x, w, pad = randn(Float32, extent, extent, inputs, batch), randn(Float32, window, window, inputs, outputs), window ÷ 2
    dims = NNlib.DenseConvDims(x, w; padding = pad, stride, flipkernel = true)
    y, back = Briki.pullback(Briki.conv, x, w; pad, stride)
    dy = randn(Float32, size(y))
    their_gradients() = (NNlib.∇conv_data(dy, w, dims), NNlib.∇conv_filter(x, dy, dims))
    all(map(isapprox, (y, back(dy)...), (NNlib.conv(x, w, dims), their_gradients()...))) || error("the results differ")

    forward = race(() -> NNlib.conv(x, w, dims), () -> Briki.conv(x, w; pad, stride))
    backward = race(their_gradients, () -> back(dy))
    @printf("%-34s", "$(join(size(x), '×')), $(window)×$window/$stride, $outputs")
    for (theirs, ours) in (forward, backward, forward + backward)
        @printf("%8.1f %6.1f %5.1f", theirs, ours, theirs / ours)
    end
    println()
end

println("NNlib's and Briki's milliseconds on $(Threads.nthreads()) and $(Briki.threads()) threads, and their ratio")
@printf("%-34s%21s%21s%21s\n", "", "forward", "both gradients", "together")
foreach(layer -> compare(layer...), LAYERS)
