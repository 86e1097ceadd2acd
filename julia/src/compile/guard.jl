# A copy of all the state that a function can reach, to tell whether any of it has changed.

"The value of a field or a variable that has none."
struct Unset end

"A field of a mutable object, a global variable of a module, or all the elements of an array."
struct Check
    holder::Any
    name::Union{Int,Symbol,Nothing}
    expected::Any
    origin::Origin
end

field_or_unset(@nospecialize(holder), i::Int) = isdefined(holder, i) ? getfield(holder, i) : Unset()
global_or_unset(holder::Module, name::Symbol) = isdefined(holder, name) ? getglobal(holder, name) : Unset()
element_or_unset(array::DenseArray, i::Int) = isassigned(array, i) ? array[i] : Unset()

function has_elements(array::DenseArray, expected::DenseArray)
    size(array) == size(expected) || return false
    isbitstype(eltype(array)) || return all(i -> element_or_unset(array, i) === element_or_unset(expected, i), eachindex(array))
    return GC.@preserve array expected 0 == @ccall memcmp(pointer(array)::Pointer, pointer(expected)::Pointer, sizeof(array)::Csize_t)::Cint
end

function holds((; holder, name, expected)::Check)
    name isa Int && return field_or_unset(holder, name) === expected
    name isa Symbol && return global_or_unset(holder::Module, name) === expected
    return has_elements(holder, expected)::Bool
end

struct Guard
    checks::Vector{Check}
    numeric_arrays::Vector{Check}
    tensors::Vector{Tensor} # which must not have been freed. The library checks the rest.
    tensor_origins::Vector{Origin}
end
Guard() = Guard(Check[], Check[], Tensor[], Origin[])

"Where the code names something that has changed, or `nothing`."
function first_failure(guard::Guard)
    for check in guard.checks
        holds(check) || return check.origin
    end
    freed = findfirst(is_freed, guard.tensors)
    return freed === nothing ? nothing : guard.tensor_origins[freed]
end

"The check of an array whose memory a tensor shows, so that Julia code and kernels could see each other's writes."
function first_shared(guard::Guard)
    isempty(guard.numeric_arrays) && return nothing
    for shared in @lock(ENTRUSTED_LOCK, Any[box[] for box in values(ENTRUSTED)]), check in guard.numeric_arrays
        shared isa AbstractArray && Base.mightalias(shared, check.holder)::Bool && return check
    end
    return nothing
end
