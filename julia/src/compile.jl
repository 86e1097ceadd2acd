# `compile`: a function or a model, captured once and replayed in one C call.

const MOST_OUTLINES = 256

"Marks the place of a tensor in an outline, which is what remains of arguments or results without their tensors."
struct Slot end

"The outline of a vector, which unlike one is compared by its contents."
struct ListOutline
    items::Tuple
end

function take_apart(@nospecialize(value), data::Vector{Any})
    value isa Union{Tensor,AbstractArray{<:Number}} && return (push!(data, value); Slot())
    value isa Union{Tuple,NamedTuple} && return map(each -> take_apart(each, data), value)
    return value isa AbstractVector ? ListOutline(take_apart(Tuple(value), data)) : value
end

function put_together(@nospecialize(outline), tensors::Vector{Tensor})
    outline isa Slot && return popfirst!(tensors)
    outline isa Union{Tuple,NamedTuple} && return map(each -> put_together(each, tensors), outline)
    return outline isa ListOutline ? collect(put_together(outline.items, tensors)) : outline
end

function check_results(@nospecialize outline)
    outline isa ListOutline && return check_results(outline.items)
    outline isa Union{Tuple,NamedTuple} && return foreach(check_results, outline)
    isbits(outline) || outline isa Union{String,Symbol,Type} ||
        refuse(:capture, "a compiled function cannot make a ", typeof(outline), " again. Return tensors and plain values, ",
               "in tuples, named tuples or vectors")
    return nothing
end

"A plan, with the outlines that its keys and tags number."
mutable struct Captures
    const plan::Handle
    const keys::IdDict{Any,Int}
    const results::Vector{Any}
    most_results::Int
end
Captures() = Captures(Handle(@checked bk_plan_new(_)), IdDict{Any,Int}(), Any[], 0)

mutable struct Compiled <: Function
    const f::Any
    const device::Device
    const lock::Threads.SpinLock # guards `captures`
    captures::Captures
end

"""
    compile(f; device)

Makes a whole training step, a function or a model run as one optimised call. The Julia code runs only when no earlier capture
fits the arguments. Tensors that it makes and does not return are freed at its end.

Arrays among the arguments become tensors on `device`: by default that of the layers or tensors which `f` holds, or else
`"auto"`.
"""
function compile(@nospecialize(f); device = nothing)
    place = device !== nothing ? device : isempty(leaves(f)) ? "auto" : device_of_arguments(Any[f])
    return Compiled(f, Briki.device(place), Threads.SpinLock(), Captures())
end

children(compiled::Compiled) = Part["" => compiled.f]
Base.show(io::IO, compiled::Compiled) = print(io, "compile(", repr(compiled.f), ")")
Base.show(io::IO, ::MIME"text/plain", compiled::Compiled) = show(io, compiled)
Base.deepcopy_internal(compiled::Compiled, seen::IdDict) = compile(Base.deepcopy_internal(compiled.f, seen); compiled.device)

function (compiled::Compiled)(@nospecialize(arguments...); options...)
    is_capturing() && return compiled.f(arguments...; options...)
    inputs = Any[]
    return run_compiled(compiled, take_apart((arguments, values(options)), inputs), inputs)
end

function run_compiled(compiled::Compiled, @nospecialize(outline), inputs::Vector{Any})
    captures, key, room = @lock compiled.lock begin
        known = compiled.captures
        max(length(known.keys), length(known.results)) < MOST_OUTLINES || (known = compiled.captures = Captures())
        known, get!(known.keys, outline, length(known.keys)), known.most_results
    end
    return with_operands(inputs, compiled.device) do operands
        outputs, tag = fill(C_NULL, room), Ref{Int64}()
        @checked bk_plan_replay(context(), captures.plan, key::UInt64, operands, length(inputs)::Int32, outputs, room::Int32, tag)
        tag[] < 0 && ((outputs, tag[]) = capture(compiled, captures, key, outline, operands))
        put_together(@lock(compiled.lock, captures.results[tag[]+1]), Tensor[adopt(each) for each in outputs if each != C_NULL])
    end
end

function capture(compiled::Compiled, captures::Captures, key::Int, @nospecialize(outline), operands::Handles)
    own, stand_ins, results = context(), similar(operands.pointers), Tensor[]
    @checked bk_plan_begin(own, captures.plan, key::UInt64, operands, length(stand_ins)::Int32, stand_ins)
    made = own.captured = Tensor[]
    tag = try
        arguments, options = put_together(outline, adopt.(stand_ins))
        found = Any[]
        shape = take_apart(compiled.f(arguments...; options...), found)
        check_results(shape)
        all(each -> each isa Tensor, found) || refuse(:capture, "a compiled function returns tensors, not arrays")
        own.captured = nothing
        append!(results, (adopt(retain(address(each))) for each in found))
        @lock compiled.lock note_results!(captures, shape, length(results))
    catch
        own.captured = nothing
        foreach(free!, made)
        release(@ccall libbriki.bk_plan_cancel(own.handle::Pointer)::Pointer) # the first error is the one to report
        rethrow()
    end
    # To the library, a tensor that merely awaits the collector would be state that each replay has to write.
    foreach(free!, made)
    outputs = fill(C_NULL, length(results))
    @checked_once bk_plan_end(own, tag::Int64, Handles(results), length(results)::Int32, outputs)
    foreach(free!, results)
    return outputs, tag
end

function note_results!(captures::Captures, @nospecialize(outline), count::Int)
    captures.most_results = max(captures.most_results, count)
    return @something(findfirst(known -> known === outline, captures.results), length(push!(captures.results, outline))) - 1
end

"A table of each capture's kernels, with algorithm, time, share of the machine's peak, and memory."
explain(compiled::Compiled) = Text(take_text(@checked bk_plan_explain(context(), compiled.captures.plan, _)))

"Makes every compiled function capture again, after a change to a Julia variable that one reads."
recapture!() = @ccall libbriki.bk_plans_notify(0::UInt64)::Cvoid
