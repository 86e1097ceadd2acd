# One training step of a Flux loop, with and without `Briki.accelerate`: `julia tests/bench/flux.jl [batch size] [steps]`, in an
# environment with Briki and Flux. Lux is timed too if it is there. Each side has one thread and they take turns. Processor time
# counts, so a busy machine will do.

import Briki
using Flux, LinearAlgebra, Printf, Random, Statistics

const HAS_LUX = Base.find_package("Lux") !== nothing
HAS_LUX && import Lux

function vgg16()
    layers, channels = Any[], 3
    for widths in ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
        for width in widths
            push!(layers, Conv((3, 3), channels => width, relu; pad = 1), BatchNorm(width))
            channels = width
        end
        push!(layers, MaxPool((2, 2)))
    end
    return Chain([layers; Flux.flatten; Dense(512 => 4096, relu); Dropout(0.5); Dense(4096 => 4096, relu); Dropout(0.5); Dense(4096 => 10)])
end

function normed(size, channels, σ = identity; stride = 1)
    return [Conv((size, size), channels; stride, pad = size ÷ 2, bias = false), BatchNorm(channels[2], σ)]
end

add_relu(x, y) = relu.(x .+ y)

function block((inputs, outputs), stride)
    branch = Chain([normed(3, inputs => outputs, relu; stride); normed(3, outputs => outputs)])
    return Parallel(add_relu, branch, stride == 1 ? identity : Chain(normed(1, inputs => outputs; stride)))
end

function resnet18()
    stage(inputs, outputs) = [block(inputs => outputs, inputs == outputs ? 1 : 2), block(outputs => outputs, 1)]
    stages = stage.((64, 64, 128, 256), (64, 128, 256, 512))
    return Chain([normed(3, 3 => 64, relu); stages...; GlobalMeanPool(); Flux.flatten; Dense(512 => 10)])
end

function lux_convnet()
    normed(channels) = [Lux.Conv((3, 3), channels; pad = 1), Lux.BatchNorm(channels[2], relu)]
    pool = Lux.MaxPool((2, 2))
    layers = [normed(3 => 32); normed(32 => 64); pool; normed(64 => 128); normed(128 => 128); pool; normed(128 => 256)]
    return Lux.Chain(layers..., Lux.GlobalMeanPool(), Lux.FlattenLayer(), Lux.Dense(256 => 10))
end

processor_seconds() = ccall(:clock, Clong, ()) / 1e6

"A function that takes one step on a batch, and gives the loss."
function flux_trainer(model)
    optimiser = Flux.setup(Adam(3.0f-4), model)
    return function (x, y)
        loss, grads = Flux.withgradient(m -> Flux.logitcrossentropy(m(x), y), model)
        Flux.update!(optimiser, model, grads[1])
        return loss
    end
end

function lux_trainer(model)
    state = Lux.Training.TrainState(model, Lux.setup(Xoshiro(1), model)..., Adam(3.0f-4))
    return function (x, y)
        _, loss, _, state = Lux.Training.single_train_step!(Lux.AutoZygote(), Lux.CrossEntropyLoss(; logits = true), (x, y), state)
        return loss
    end
end

function compare(name, trainer, model, batch_size, steps)
    x, y = rand(Float32, 32, 32, 3, batch_size), Flux.onehotbatch(rand(1:10, batch_size), 1:10)
    models = (model, Briki.accelerate(deepcopy(model)))
    trainers, seconds, losses = map(trainer, models), (Float64[], Float64[]), (Float32[], Float32[])
    for step in 0:steps, side in 1:2 # the first compiles
        GC.gc() # or one side would collect the other's garbage
        Random.seed!(step)
        start = processor_seconds()
        push!(losses[side], trainers[side](x, y))
        step > 0 && push!(seconds[side], processor_seconds() - start)
    end
    plain, fast = median.(seconds)
    @printf("%s on %d images: plain %.3f s, accelerated %.3f s, %.1f times as fast\n", name, batch_size, plain, fast, plain / fast)
    println("  losses ", losses[1], "\n     and ", losses[2], "\n  ", Briki.explain(models[2]))
end

function main(batch_size = 128, steps = 3)
    BLAS.set_num_threads(1)
    Briki.threads!(1)
    compare("VGG-16", flux_trainer, vgg16(), batch_size, steps)
    compare("ResNet-18", flux_trainer, resnet18(), batch_size, steps)
    HAS_LUX && compare("Lux's five convolutions", lux_trainer, lux_convnet(), batch_size, steps)
end

abspath(PROGRAM_FILE) == (@__FILE__) && main(parse.(Int, ARGS)...)
