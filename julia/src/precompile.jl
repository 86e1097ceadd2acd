# Compiles the common paths into the package's image. Nothing here runs, as the library is not loaded while precompiling.

function typical_use(x::Array{Float32,4}, y::Vector{Int}, tensor::Tensor, model::Chain)
    for σ in (relu, identity)
        Conv((3, 3), 1 => 1, σ), Conv((3, 3), 1 => 1, σ; pad = 1), Dense(1 => 1, σ), BatchNorm(1, σ)
    end
    Conv((3, 3), 1 => 1), Dense(1 => 1), BatchNorm(1), MaxPool((2, 2)), MeanPool((2, 2)), Dropout(0.5)
    model |> device("auto")
    optimizer = Adam(model, 1.0f-3)
    zerograd!(optimizer), backward!(tensor), step!(optimizer), testmode!(model)
    logitcrossentropy(tensor, y), logitcrossentropy(tensor, tensor), flatten(tensor), relu(tensor), tensor + tensor
    return conv(x, x), only(tensor), onecold(tensor), sum(tensor)
end

if ccall(:jl_generating_output, Cint, ()) == 1
    precompile(typical_use, (Array{Float32,4}, Vector{Int}, Tensor, Chain))
    # What is reached by dynamic dispatch.
    for signature in ((__init__,), (release, Tensor), (release, Handle), (release, LayerCore), (release, Optimizer),
                      (forget, Pointer), (Chain, Any, Vararg{Any}), (gradient, Any, Any),
                      (withgradient, Any, Any), (children, Any), (children, Chain), (children, Union{Tuple,AbstractArray}), (relu, Tensor),
                      (flatten, Tensor), (logitcrossentropy, Tensor, Vector{Int}), (logitcrossentropy, Tensor, Tensor),
                      (Array, Tensor), (compile, Any), (run_compiled, Compiled, Any), (Survey, Any, Outline),
                      (|>, Chain, Device), (getindex, State, String),
                      (Conv, Dims{2}, Pair{Int,Int}, Any), (Dense, Pair{Int,Int}, Any), (Dense, Pair{Int,Int}), (MaxPool, Dims{2}))
        precompile(Tuple{Core.Typeof(signature[1]),signature[2:end]...})
    end
    precompile(Tuple{Chain,Any})
    for L in (Dense, Conv, MaxPool, MeanPool, BatchNorm, Dropout), X in (Tensor, Array{Float32,4})
        precompile(Tuple{L,X})
    end
    for (T, N) in ((Float32, 0), (Float32, 1), (Float32, 2), (Float32, 4), (Int, 1))
        precompile(as_tensor, (Array{T,N}, Device))
        precompile(share_or_upload, (Array{T,N}, Device))
        precompile(download, (Tensor, Type{T}, Dims{N}))
    end
end
