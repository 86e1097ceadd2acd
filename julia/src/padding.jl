# Padding that the library's ops do not take as it is: by name, and negative.

"""
    SamePad()

A `pad` that keeps the size, apart from the stride. An even window gets the odd element in front, as in Flux, whereas
`pad = :same` puts it behind, as in PyTorch.
"""
struct SamePad end

Base.show(io::IO, ::SamePad) = print(io, "SamePad()")

function option(options::Attributes, name::Symbol, @nospecialize default)
    position = findlast(each -> each.first === name, options)
    return position === nothing ? default : something(options[position].second, default)
end

with_option(options::Attributes, name::Symbol, @nospecialize value) = push!(filter(each -> each.first !== name, options), name => value)

"A number for each spatial dimension."
function per_dimension(options::Attributes, name::Symbol, default::Int, spatial::Int)
    values = Int[option(options, name, default)...]
    length(values) in (1, spatial) || refuse(:argument, name, " has ", length(values), " values for ", spatial, " spatial dimensions")
    return length(values) == spatial ? values : fill(values[1], spatial)
end

"The options with `SamePad()` or `:same` as numbers."
function resolve_pad(options::Attributes, window::Vector{Int}, transposed::Bool = false)
    pad = option(options, :pad, 0)
    pad isa SamePad || pad === :same || return options
    stride, dilation = (per_dimension(options, name, 1, length(window)) for name in (:stride, :dilation))
    totals = !transposed ? (window .- 1) .* dilation : pad isa SamePad ? (window .- stride) .* dilation : (window .- 1) .* dilation .+ 1 .- stride
    before = pad isa SamePad ? cld.(totals, 2) : fld.(totals, 2)
    return with_option(options, :pad, Int[side for d in eachindex(totals) for side in (before[d], totals[d] - before[d])])
end

is_negative(@nospecialize pad) = pad isa Union{Tuple,AbstractVector} ? any(is_negative, pad) : pad isa Signed && !(pad isa SymbolicInt) && pad < 0

"(before, after) for each spatial dimension."
function pad_sides(options::Attributes, spatial::Int)
    given = Int[option(options, :pad, 0)...]
    return length(given) == 2spatial ? given : repeat(per_dimension(options, :pad, 0, spatial); inner = 2)
end

"Negative padding crops the input of a convolution or a pooling, and extends the result of a transposed convolution."
function windowed_with_negative_pad(op::String, inputs::Vector{Any}, window::Vector{Int}, options::Attributes)
    spatial, x = length(window), as_tensor(inputs[1], device_among(inputs))
    sides = pad_sides(options, spatial)
    if op != "conv_transpose"
        cropped = call("pad", x; pad = min.(sides, 0))
        return windowed(op, Any[cropped, inputs[2:end]...], window, with_option(options, :pad, max.(sides, 0)))
    end
    sides[2:2:end] .-= per_dimension(options, :outpad, 0, spatial)
    outpad = clamp.(.-sides[2:2:end], 0, per_dimension(options, :stride, 1, spatial) .- 1) # which the kernel adds at no cost
    sides[2:2:end] .+= outpad
    options = with_option(with_option(options, :outpad, outpad), :pad, max.(sides, 0))
    any(<(0), sides) || return windowed(op, inputs, window, options)
    y = call("pad", windowed(op, Any[x, inputs[2]], window, options); pad = max.(.-sides, 0))
    return inputs[3] === nothing ? y : y .+ reshape(inputs[3], ntuple(_ -> 1, spatial)..., :)
end
