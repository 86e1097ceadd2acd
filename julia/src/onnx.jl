# Models from and to ONNX files.

"What [`load_onnx`](@ref) gives. It takes the graph's inputs in order, and gives one output or a tuple."
struct OnnxModel <: Layer
    core::LayerCore
    has_only_tensors::Bool # as the file declares its inputs and outputs
end

function OnnxModel(pointer::Pointer, source::String, place::Device)
    own = LayerCore(Handle(pointer), identity, "", Attributes(), Any[source], Attributes(), place, false)
    return OnnxModel(own, !occursin(r"\"(sequence|optional)\": true|\"dtype\": null", describe_onnx(own)))
end

"""
    load_onnx(path_or_bytes; device = "cpu")

An ONNX model as a layer, in test mode. Sizes are the file's shapes reversed. Values are not translated, so indices in its
inputs and outputs count from 0. An error with the code `:unsupported` lists all that the model needs and Briki lacks.
A sequence is a vector of arrays, and an empty optional is `nothing`.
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
describe_onnx(model::OnnxModel) = describe_onnx(core(model))
describe_onnx(own::LayerCore) = take_text(@checked bk_onnx_describe(own, C_NULL, C_NULL, _))

function run_on_tensors(own::LayerCore, inputs::Vector{Any})
    count = Ref{Int32}()
    @checked bk_onnx_describe(own, C_NULL, count, C_NULL)
    return forward(own, inputs, Int(count[]))
end

function run_on_values(own::LayerCore, inputs::Vector{Any})
    leaves = Any[]
    map_nested(x -> push!(leaves, x), inputs)
    foreach(note_input, leaves)
    place = device_among(leaves, own.device)
    placed = map_nested(x -> x isa Data ? operand(x, place) : x, Tuple(inputs))
    return with_value(values -> take_value(@checked bk_onnx_run(context(), own, values, _)), placed)
end

function run_graph(model::OnnxModel, inputs::Vector{Any})
    outputs = (getfield(model, :has_only_tensors) ? run_on_tensors : run_on_values)(core(model), inputs)
    return length(outputs) == 1 ? outputs[1] : Tuple(outputs)
end

(model::OnnxModel)(x::Data) = run_graph(model, Any[x])
(model::OnnxModel)(inputs::Union{Data,Nothing}...) = run_graph(model, Any[inputs...])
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

const USER_LINES = Dict{Any,String}() # by return address, since looking one up is slow
const USER_LINES_LOCK = ReentrantLock()

function is_users(frame::Base.StackTraces.StackFrame)
    file = String(frame.file)
    in_base = !isabspath(file) && endswith(file, ".jl")
    return !(frame.from_c || in_base || startswith(file, @__DIR__) || occursin("/stdlib/v", file))
end

function user_line(address)
    frames = filter(is_users, Base.StackTraces.lookup(address))
    return isempty(frames) ? "" : string(basename(String(frames[1].file)), ":", frames[1].line)
end

function locate(::Pointer, text::Ptr{UInt8}, room::Int32)
    try
        for address in backtrace()
            line = @lock USER_LINES_LOCK get!(() -> user_line(address), USER_LINES, address)
            isempty(line) && continue
            sizeof(line) <= room && GC.@preserve line unsafe_copyto!(text, pointer(line), sizeof(line))
            break
        end
    catch # an exception cannot pass through the library, and the place is only for messages
    end
    return nothing
end

function trace(@nospecialize(model), inputs::State)
    own = context()
    with_dict(dict -> @checked(bk_recording_begin(own, dict)), inputs)
    own.exporting = true
    outputs = try
        @checked bk_recording_set_locator(own, @cfunction(locate, Cvoid, (Pointer, Ptr{UInt8}, Int32)), C_NULL)
        new_dict(State(ports(model((call("contiguous", call("clone", x)) for x in tensors_of(inputs))...), "output")))
    catch
        release(@ccall libbriki.bk_recording_end(own.handle::Pointer, C_NULL::Pointer, C_NULL::Pointer)::Pointer)
        rethrow()
    finally
        own.exporting = false
    end
    return Handle(@checked_once bk_recording_end(own, outputs, _))
end

"Names each dynamic dimension among the metadata, under its input and its axis in the library."
function name_dynamic_axes!(inputs::State, dynamic)
    for (name, dims) in as_parts(dynamic), (dim, symbol) in (dims isa Pair ? (dims,) : dims)
        haskey(inputs, name) || refuse(:argument, "dynamic names ", repr(name), ", but the inputs are ", join(inputs.names, ", "))
        inputs.metadata["$name:$(axis(inputs[name], dim))"] = String(symbol)
    end
end

"""
    save_onnx(path, model, inputs; dynamic = (), opset = nothing)

Writes what `model` computes in test mode. `inputs` is one example, which the file calls `input`, or a tuple or a named tuple of
them. A model that gives a named tuple names its outputs. `dynamic` names the dimensions that may vary, as in
`(; input = 4 => "batch")` or `(; image = (1 => "width", 2 => "height"))`. Their sizes are then symbols, whose
arithmetic the file repeats. The opset is 18 unless it is given, or a loaded model has a later one.
"""
function save_onnx(path::AbstractString, @nospecialize(model), @nospecialize(inputs); dynamic = (),
                   opset::Union{Integer,Nothing} = nothing)
    place = device_of_arguments(Any[model, inputs])
    examples = State(name => detach(as_tensor(each, place)) for (name, each) in ports(inputs, "input"))
    name_dynamic_axes!(examples, dynamic)
    graph = evaluating(() -> trace(model, examples), model)
    with_dict(tensors_by_name(model)) do dict
        @checked bk_onnx_save(context(), Handles([graph]), 1::Int32, dict, something(opset, 0)::Int32, path::Cstring)
    end
    free!(graph)
    return nothing
end
