# A layer of Flux that has no twin here, as part of one of this package's models.

"Runs the layer's own code, with `tensors` in place of its arrays."
struct Hosted
    layer::Any
    arrays::Vector{Any} # of the layer, in the order of `tensors`
    tensors::State
    mode::Dropout       # which is never called. `testmode!` sets it like any layer's
end

children(hosted::Hosted) = Part[hosted.tensors..., "" => hosted.mode]
Base.show(io::IO, hosted::Hosted) = print(io, "Briki.Hosted(", kind_of(hosted.layer), ")")

stand_ins(hosted::Hosted) = IdDict{Any,Tensor}(zip(hosted.arrays, tensors_of(hosted.tensors)))

function (hosted::Hosted)(inputs...; options...)
    place = device_among(Any[inputs..., tensors_of(hosted.tensors)...], core(hosted.mode).device)
    mirror = Mirror(place, is_training(core(hosted.mode)), stand_ins(hosted))
    layer = reflect!(mirror, hosted.layer, false)
    result = on_arrays(layer.copy, map_nested(each -> is_float_array(each) ? as_tensor(each, place) : each, inputs)...; options...)
    require_unchanged(layer)
    for (array, source) in mirror.sources
        source.written === nothing || nograd(() -> copyto!(mirror.stand_ins[array], source.written))
    end
    return result
end

"Calls `f(path, array)` for each floating array in `value`, and gives a copy with the results in their places."
function map_arrays(f, @nospecialize(value), path::String = "")
    is_float_array(value) && return f(path, value)
    inside = contents(value)
    inside === nothing && return value
    parts = Any[map_arrays(f, part, joined(path, string(name isa Int ? name - 1 : name))) for (name, part) in zip(part_names(value), inside)]
    return !ismutable(value) && are_identical(inside, parts) ? value : something(with_contents(value, parts))
end
