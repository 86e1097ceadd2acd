# What the tests compare with: plain loops and finite differences, in Float64.

on(array) = Tensor(copy(array); device = DEVICE)

same(tensor::Tensor, expected::AbstractArray; rtol = 1e-10) = size(tensor) == size(expected) && same(Array(tensor), expected; rtol)
same(tensor::Tensor, expected::Number; rtol = 1e-10) = same(tensor, fill(expected); rtol)
function same(@nospecialize(actual::AbstractArray), @nospecialize(expected::AbstractArray); rtol = 1e-10)
    return size(actual) == size(expected) && close_to(Vector{Float64}(vec(collect(actual))), Vector{Float64}(vec(collect(expected))), rtol)
end
close_to(actual, expected, rtol) = all(i -> abs(actual[i] - expected[i]) <= rtol * (1 + abs(expected[i])), eachindex(actual))

product(a, b) = [sum(a[i, k] * b[k, j] for k in axes(a, 2)) for i in axes(a, 1), j in axes(b, 2)]

"`pad` is (before, after) for the width, and then for the height."
function reference_conv(x, w; stride = (1, 1), pad = (0, 0, 0, 0), dilation = (1, 1), groups = 1)
    extent(d) = (size(x, d) + pad[2d-1] + pad[2d] - dilation[d] * (size(w, d) - 1) - 1) ÷ stride[d] + 1
    y = zeros(extent(1), extent(2), size(w, 4), size(x, 4))
    for at in CartesianIndices(y), tap in CartesianIndices(size(w)[1:3])
        i, j = ((at[d] - 1) * stride[d] + (tap[d] - 1) * dilation[d] + 1 - pad[2d-1] for d in 1:2)
        channel = (at[3] - 1) ÷ (size(w, 4) ÷ groups) * size(w, 3) + tap[3]
        checkbounds(Bool, x, i, j, 1, 1) && (y[at] += x[i, j, channel, at[4]] * w[tap, at[3]])
    end
    return y
end

function reference_pool(f, x, window, stride = window)
    (kw, kh), (sw, sh) = window, stride
    return [f(x[i:i+kw-1, j:j+kh-1, c, n]) for i in 1:sw:size(x, 1)-kw+1, j in 1:sh:size(x, 2)-kh+1, c in axes(x, 3), n in axes(x, 4)]
end

average(x; dims = :) = (total = sum(x; dims); total ./ (length(x) ÷ length(total)))
standardized(x, dims) = (centred = x .- average(x; dims); centred ./ sqrt.(average(centred .^ 2; dims) .+ 1e-5))
reference_logsoftmax(x, dims = 1) = x .- log.(sum(exp.(x); dims))

function finite_differences(@nospecialize(f), x::Array{Float64}; step = 1e-6)
    slopes = similar(x)
    for i in eachindex(x)
        above, below = copy(x), copy(x)
        above[i] += step
        below[i] -= step
        slopes[i] = (f(above) - f(below)) / 2step
    end
    return slopes
end

small_network(middle...) = Chain(Conv((3, 2), 1 => 3, tanh), middle..., MeanPool((2, 2)), flatten, Dense(12 => 3)) |> DEVICE
small_batch(T = Float32, count = 8) = randn(T, 6, 5, 1, count), rand(1:3, count)
