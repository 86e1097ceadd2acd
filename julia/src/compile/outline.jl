# Arguments and results, as their tensors and the rest.

"Marks the place of a tensor."
struct Slot
    from_layer::Bool
end

"Comes before the items of a tuple, a named tuple or a vector."
struct Group
    type::DataType
    count::Int
end

struct Outline
    marks::Vector{Any} # slots, groups and all other values, depth first
    tensors::Vector{Tensor}
    vectors::Vector{Any}
end
Outline(@nospecialize value) = take_apart!(Outline(Any[], Tensor[], Any[]), value, 0)

function take_apart!(outline::Outline, @nospecialize(value), depth::Int)
    if value isa Tensor
        push!(outline.marks, Slot(value.from_layer))
        push!(outline.tensors, value)
    elseif depth <= DEEPEST_NESTING && (value isa Union{Tuple,NamedTuple} || (value isa Vector && is_list(value)))
        items = items_of(value)
        push!(outline.marks, Group(typeof(value), length(items)))
        value isa Vector && push!(outline.vectors, value)
        for each in items
            take_apart!(outline, each, depth + 1)
        end
    else
        push!(outline.marks, value)
    end
    return outline
end

"Takes one value from the start of `marks` and `tensors`."
function put_together!(marks::Vector{Any}, tensors::Vector{Tensor})
    mark = popfirst!(marks)
    mark isa Slot && (tensors[1].from_layer = mark.from_layer; return popfirst!(tensors))
    mark isa Group || return mark
    items = Any[put_together!(marks, tensors) for _ in 1:mark.count]
    return mark.type <: Vector ? mark.type(items) : mark.type <: Tuple ? (items...,) : mark.type((items...,))
end

is_unchanged(before::Outline, after::Outline) =
    are_identical(before.marks, after.marks) && are_identical(before.tensors, after.tensors) && are_identical(before.vectors, after.vectors)

"Whether the value can be given again, as it has no state."
is_constant(@nospecialize mark) = mark isa Union{Group,String,Symbol,Type,Device} || isbits(mark)
