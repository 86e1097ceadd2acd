# Models from and to ONNX files.

"What [`load_onnx`](@ref) gives. It takes the graph's inputs in order, and gives one output or a tuple."
struct OnnxModel <: Layer
    core::LayerCore
end

function OnnxModel(pointer::Pointer, source::String, place::Device)
    return OnnxModel(LayerCore(Handle(pointer), identity, "", Attributes(), Any[source], Attributes(), place, false))
end

"""
    load_onnx(path_or_bytes; device = "cpu")

An ONNX model as a layer, in test mode. Sizes are the file's shapes reversed. Values are not translated, so indices in its
inputs and outputs count from 0. An error with the code `:unsupported` lists all that the model needs and Briki lacks.
"""
function load_onnx(path::AbstractString; device = "cpu")
    place = Briki.device(device)
    relieve_pressure()
    return OnnxModel(@checked(bk_onnx_load(context(), path::Cstring, place, _)), String(path), place)
end

function load_onnx(bytes::AbstractVector{UInt8}; device = "cpu")
    place = Briki.device(device)
    relieve_pressure()
    pointer = @checked bk_onnx_decode(context(), convert(Vector{UInt8}, bytes), length(bytes)::Int64, place, _)
    return OnnxModel(pointer, "$(length(bytes)) bytes", place)
end

"JSON with the model's opset, and the name, type and shape of each input and output."
describe_onnx(model::OnnxModel) = take_text(@checked bk_onnx_describe(core(model), C_NULL, C_NULL, _))

function run_graph(own::LayerCore, inputs::Vector{Any})
    count = Ref{Int32}()
    @checked bk_onnx_describe(own, C_NULL, count, C_NULL)
    outputs = forward(own, inputs, Int(count[]))
    return length(outputs) == 1 ? outputs[1] : Tuple(outputs)
end

(model::OnnxModel)(x::Data) = run_graph(core(model), Any[x])
(model::OnnxModel)(inputs::Data...) = run_graph(core(model), Any[inputs...])
(model::OnnxModel)(inputs::Tuple) = model(inputs...)

"Names one value `kind`, those of a tuple `kind_0` and so on, and those of a named tuple as they are."
function ports(@nospecialize(value), kind::String)
    named = value isa NamedTuple ? as_parts(value) :
            value isa Tuple ? Part["$(kind)_$(i - 1)" => each for (i, each) in enumerate(value)] : Part[kind=>value]
    for (name, each) in named
        each isa (kind == "input" ? Data : Tensor) || refuse(:type, "a ", typeof(each), " cannot be the ", kind, " ", repr(name))
    end
    return named
end

function record(@nospecialize(model), inputs::State)
    own = context()
    with_dict(dict -> @checked(bk_recording_begin(own, dict)), inputs)
    own.exporting = true
    outputs = try
        new_dict(State(ports(model((call("contiguous", call("clone", x)) for x in tensors_of(inputs))...), "output")))
    catch
        release(@ccall libbriki.bk_recording_end(own.handle::Pointer, C_NULL::Pointer, C_NULL::Pointer)::Pointer)
        rethrow()
    finally
        own.exporting = false
    end
    return Handle(@checked_once bk_recording_end(own, outputs, _))
end

"The name of each dynamic dimension, by its input and its axis in the library."
const Symbols = Dict{Tuple{String,Int},String}

function dynamic_axes(inputs::State, dynamic)
    symbols = Symbols()
    for (name, dims) in as_parts(dynamic), (dim, symbol) in (dims isa Pair ? (dims,) : dims)
        haskey(inputs, name) || refuse(:argument, "dynamic names ", repr(name), ", but the inputs are ", join(inputs.names, ", "))
        symbols[name, axis(inputs[name], dim)] = String(symbol)
    end
    return symbols
end

# Beside a multiple of 192, beyond the tiles and multiples that models use, and below the other dimensions.
const FURTHER_EXTENTS = ((n -> (3n ÷ 192 + 1) * 192 + step for step in -1:1)..., n -> (4096 ÷ max(n, 1) + 3) * n, n -> n > 3 ? n ÷ 2 : n)

"Records the model at other extents of one dimension, from which the library tells how its sizes follow that one."
function record_varied(@nospecialize(model), inputs::State, symbols::Symbols, symbol::String)
    function attempt(resize)
        grown(name, x) = [get(symbols, (name, i - 1), "") == symbol ? resize(n) : n for (i, n) in enumerate(shape(x))]
        resized = State(name => call("expand", similar(x, ()); shape = grown(name, x)) for (name, x) in inputs) # takes no memory
        return record(model, resized)
    end
    function if_accepted(resize)
        try
            return [attempt(resize)]
        catch cause
            cause isa InterruptException && rethrow()
            return Handle[]
        end
    end
    # An odd extent shows which way sizes are rounded, but many models take only multiples.
    doubled, odd = attempt(n -> 2n), if_accepted(n -> 2n + 1)
    return vcat(doubled, isempty(odd) ? attempt(n -> 3n) : odd, map(if_accepted, FURTHER_EXTENTS)...)
end

"""
    save_onnx(path, model, inputs; dynamic = (), opset = 18)

Writes what `model` computes in test mode. `inputs` is one example, which the file calls `input`, or a tuple or a named tuple of
them. A model that gives a named tuple names its outputs. `dynamic` names the dimensions that may vary, as in
`(; input = 4 => "batch")` or `(; image = (1 => "width", 2 => "height"))`.
"""
function save_onnx(path::AbstractString, @nospecialize(model), @nospecialize(inputs); dynamic = (), opset::Integer = 18)
    place = device_of_arguments(Any[model, inputs])
    examples = State(name => detach(as_tensor(each, place)) for (name, each) in ports(inputs, "input"))
    symbols, names = dynamic_axes(examples, dynamic), tensors_by_name(model)
    recordings = evaluating(model) do
        varied = (record_varied(model, examples, symbols, symbol) for symbol in sort!(unique(values(symbols))))
        vcat([record(model, examples)], varied...)
    end
    for ((name, position), symbol) in symbols
        names.metadata["$name:$position"] = symbol
    end
    with_dict(names) do dict
        @checked bk_onnx_save(context(), Handles(recordings), length(recordings)::Int32, dict, opset::Int32, path::Cstring)
    end
    foreach(free!, recordings)
    return nothing
end
