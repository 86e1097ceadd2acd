"""
    ForeignOp("leaky(x[..., c], bias[c], slope = 0.1) -> y[..., c]")

Declares an op of your own C functions, for the life of the process. The declaration is C's, so its shapes are Julia's sizes
reversed. Call it with its inputs in order, and its attributes by name.
"""
struct ForeignOp <: Function
    name::String
    output_count::Int
end

function ForeignOp(declaration::AbstractString)
    @checked bk_op_declare(declaration::Cstring)
    return ForeignOp(strip(first(split(declaration, '('))), count('[', last(split(declaration, "->"))))
end

Base.show(io::IO, op::ForeignOp) = print(io, "ForeignOp(", op.name, ")")
Base.show(io::IO, ::MIME"text/plain", op::ForeignOp) = show(io, op)

function (op::ForeignOp)(inputs...; settings...)
    outputs = call_outputs(op.name, op.output_count, inputs...; settings...)
    return op.output_count == 1 ? outputs[1] : Tuple(outputs)
end

"""
    add_kernel!(op, source, prototype; backend = "cpu", recordable = false)

Adds a forward or backward function, described by its C prototype. `source` is the path of a shared library that has the
function, or its address, as from `@cfunction`.
"""
function add_kernel!(op::ForeignOp, source::Ptr, prototype::AbstractString; backend = "cpu", recordable::Bool = false)
    @checked bk_op_add_kernel(op.name::Cstring, string(backend)::Cstring, prototype::Cstring, source, recordable::Int32)
    return op
end

function add_kernel!(op::ForeignOp, library::AbstractString, prototype::AbstractString; options...)
    named = match(r"(\w+)\s*\(", prototype)
    named === nothing && refuse(:argument, "the prototype \"", prototype, "\" names no function")
    found = Libdl.dlsym(Libdl.dlopen(library), named[1]; throw_error = false)
    found === nothing && refuse(:argument, library, " has no function ", named[1])
    return add_kernel!(op, found, prototype; options...)
end
