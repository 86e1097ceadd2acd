# Trains LeNet on Fashion-MNIST.  Usage: julia --project=julia julia/examples/lenet.jl [folder of IDX files] [epochs]

using Briki, Random

const BATCH_SIZE = 128

"An IDX file of bytes. Its shape reversed is the Julia size, so images come as (width, height, count)."
function read_idx(folder::String, name::String)
    path = joinpath(folder, name)
    isfile(path) || isfile("$path.gz") ||
        error("$folder has no $name[.gz]. Install Debian's dataset-fashion-mnist, or name a folder of IDX files.")
    file = IOBuffer(isfile(path) ? read(path) : read(pipeline("$path.gz", `gzip -d`)))
    read(file, 3) == [0, 0, 8] || error("$path is not an IDX file of bytes")
    shape = [Int(ntoh(read(file, UInt32))) for _ in 1:read(file, UInt8)]
    return read!(file, Array{UInt8}(undef, reverse(shape)...))
end

function read_part(folder::String, part::String)
    images, labels = read_idx(folder, "$part-images-idx3-ubyte"), read_idx(folder, "$part-labels-idx1-ubyte")
    return reshape(images, 28, 28, 1, :)::Array{UInt8,4} ./ 255f0, labels::Vector{UInt8} .+ 1
end

minibatches((images, labels), order, size::Int) = ((images[:, :, :, some], labels[some]) for some in Iterators.partition(order, size))

lenet() = Chain(Conv((5, 5), 1 => 20), MaxPool((2, 2)), Conv((5, 5), 20 => 50), MaxPool((2, 2)), flatten,
                Dense(800 => 500, relu), Dense(500 => 10))

function training_step(model::Chain, optimizer)
    return compile() do images, labels
        zerograd!(optimizer)
        loss = logitcrossentropy(model(images), labels)
        backward!(loss)
        step!(optimizer)
        loss
    end
end

function main(folder::String, epochs::Int)
    Random.seed!(0)
    Briki.seed!(0)
    training, test = read_part(folder, "train"), read_part(folder, "t10k")
    model = lenet() |> device("auto")
    optimizer = Adam(model, 2e-3)
    schedule, train! = Schedule(optimizer, :cosine; T_max = epochs), training_step(model, optimizer)
    for epoch in 1:epochs
        order = randperm(length(training[2]))
        seconds = @elapsed loss = only(Briki.mean(stack([train!(x, y) for (x, y) in minibatches(training, order, BATCH_SIZE)])))
        step!(schedule)
        println("epoch $epoch: loss $(round(loss; digits = 3)), $(round(seconds; digits = 1)) s on $(device(model[1].weight))")
    end
    println("test accuracy $(round(100accuracy(model, minibatches(test, eachindex(test[2]), 250)); digits = 1))%")
end

if abspath(PROGRAM_FILE) == @__FILE__
    main(get(ARGS, 1, "/usr/share/datasets/fashion-mnist"), parse(Int, get(ARGS, 2, "4")))
end
