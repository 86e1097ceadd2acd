# Models with 8-bit weights and activations.

"""
    quantize(model, batches; keep_float = (), max_error = 0.05, dynamic, path)

A copy of `model`, or of the ONNX file of that name, for inference in int8, and JSON with the error of each layer and output.
Each of `batches` is a typical input, or a tuple of them. The layers named in `keep_float` stay in floats, and so do those
whose relative error would pass `max_error`. `dynamic` is as in [`save_onnx`](@ref), and by default each input's last
dimension. With `path`, the result is also kept there as an ONNX file.
"""
function quantize(@nospecialize(model), @nospecialize(batches); keep_float = (), max_error = nothing, dynamic = nothing, path = nothing)
    listed = batches isa Union{Tensor,AbstractArray{<:Number}} ? Any[batches] : Any[batches...]
    isempty(listed) && refuse(:argument, "quantize needs at least one batch")
    place = device_of_arguments(Any[model, listed[1]])
    samples = Any[last(port) for batch in listed for port in ports(batch, "input")]
    names = keep_float isa AbstractString ? String[keep_float] : String[string(name) for name in keep_float]
    return mktempdir() do folder
        source = model isa AbstractString ? String(model) : joinpath(folder, "model.onnx")
        target = path === nothing ? joinpath(folder, "quantized.onnx") : String(path)
        batch_axes = [name => (ndims(x) => "batch") for (name, x) in ports(listed[1], "input")]
        model isa AbstractString || save_onnx(source, model, listed[1]; dynamic = something(dynamic, Dict(batch_axes)))
        options = new_attrs(Attribute[:max_error=>max_error])
        report = with_operands(samples, place) do operands
            take_text(@checked bk_onnx_quantize(context(), source::Cstring, operands, length(samples)::Int32,
                                                names::Ptr{Cstring}, length(names)::Int32, options, target::Cstring, _))
        end
        return load_onnx(read(target); device = place), report
    end
end
