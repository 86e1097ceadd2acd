# Fourier transforms, with the arguments that FFTW has in Julia. They are not exported, so that both can be loaded.

"The library's axes. It halves the last that it is given, and Julia the first."
transformed_axes(x::Tensor, dims) = reverse!(axes_of(x, dims))

function transform(op::String, x::Data, dims; settings...)
    tensor = as_tensor(x, cpu())
    tensor = is_inexact(tensor) ? tensor : cast(Float64, tensor)
    return like_inputs(call(op, tensor; dim = transformed_axes(tensor, dims), settings...), x)
end

"The discrete Fourier transform over `dims`."
fft(x::Data, dims = 1:ndims(x)) = transform("fftn", x, dims)

"The inverse of [`fft`](@ref)."
ifft(x::Data, dims = 1:ndims(x)) = transform("ifftn", x, dims)

"[`fft`](@ref) of real values, without the negative frequencies of the first of `dims`."
rfft(x::Data, dims = 1:ndims(x)) = transform("rfftn", x, dims)

"The inverse of [`rfft`](@ref). The result has the size `d` along the first of `dims`."
function irfft(x::Data, d::Integer, dims = 1:ndims(x))
    isempty(dims) && refuse(:argument, "irfft needs a dimension to transform")
    size(x, first(dims)) == d ÷ 2 + 1 || refuse(:shape, "a length of ", d, " has ", d ÷ 2 + 1, " frequencies, not ", size(x, first(dims)))
    return transform("irfftn", x, dims; s = Any[fill(-1, length(dims) - 1); d])
end

function shifted(op::String, x::Data, dims)
    tensor = as_tensor(x, cpu())
    return like_inputs(isempty(dims) ? copy(tensor) : call(op, tensor; dim = axes_of(tensor, dims)), x)
end

"Rolls `dims` so that the frequency 0 is in their middle."
fftshift(x::Data, dims = 1:ndims(x)) = shifted("fftshift", x, dims)

"The inverse of [`fftshift`](@ref)."
ifftshift(x::Data, dims = 1:ndims(x)) = shifted("ifftshift", x, dims)

"The frequencies of [`fft`](@ref) for `n` samples at the rate `fs`, as a `Vector`."
fftfreq(n::Integer, fs::Real = 1) = take_array(call("fftfreq"; n, d = 1 / fs, dtype = Float64))

"Like [`fftfreq`](@ref), for [`rfft`](@ref)."
rfftfreq(n::Integer, fs::Real = 1) = take_array(call("rfftfreq"; n, d = 1 / fs, dtype = Float64))

VERSION >= v"1.11" && eval(Expr(:public, :fft, :ifft, :rfft, :irfft, :fftshift, :ifftshift, :fftfreq, :rfftfreq))
