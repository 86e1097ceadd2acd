# When a call may skip its Julia code.
#
# A survey shows that what the code does follows from the guarded state and the tensors. One call then shows that it leaves that
# state as it was, and the library that it can repeat the rest. The same then holds for each later call that passes the guard.

mutable struct Proof
    key::UInt64 # which the plan gives it
    const world::UInt
    const marks::Vector{Any} # of the arguments
    const is_differentiating::Bool
    const guard::Guard
    const draw::Union{Origin,Nothing}
    @atomic results::Vector{Vector{Any}} # the marks for each tag; replaced, never changed
    shares_arrays::Bool
    stack::Union{Vector,Nothing} # kept from the first call that had one, as a backtrace is slow to take
end

function Proof(@nospecialize(f), arguments::Outline)
    (; guard, draw) = Survey(f, arguments)
    return Proof(0, world_age(), arguments.marks, context().differentiating, guard, draw,
                 Vector{Any}[], false, nothing)
end

is_for(proof::Proof, arguments::Outline) = are_identical(proof.marks, arguments.marks) && proof.is_differentiating == context().differentiating

"Why the proof does not hold now, or `nothing`."
function objection(proof::Proof)
    proof.world == world_age() || return "functions keep being defined between calls"
    failed = first_failure(proof.guard)
    failed === nothing || return Blame(failed, "changes")
    shared = first_shared(proof.guard)
    return shared === nothing ? nothing : Blame(shared.origin, "shares its memory with a tensor")
end

"Whether it might hold again, as when a flag is switched back. Otherwise it would only keep dead objects alive."
function may_recur(proof::Proof)
    proof.world == world_age() && !any(is_freed, proof.guard.tensors) || return false
    return all(check -> (check.name !== nothing && is_constant(check.expected)) || holds(check), proof.guard.checks)
end

"Why a finished call may have left tensors somewhere other than in its results, or `nothing`."
function escape(proof::Proof, call::Deferral, before::Outline, after::Outline, results::Outline)
    call.ran_earlier_rule && return Deed("runs a custom gradient from before the call", call.stack)
    failed = first_failure(proof.guard)
    failed === nothing || return Blame(failed, "the call changes")
    is_unchanged(before, after) && !any(is_freed, before.tensors) || return Deed("changes one of its arguments")
    for mark in results.marks
        is_constant(mark) || return Deed("returns a value of type $(nameof(typeof(mark)))")
    end
    reached = Any[check.holder for check in proof.guard.checks if check.name === nothing]
    any(vector -> is_among(vector, reached), before.vectors) && return Deed("also reaches one of its arguments in another way")
    append!(reached, before.vectors)
    any(vector -> is_among(vector, reached), results.vectors) && return Deed("returns a vector from outside")
    return any(is_freed, results.tensors) ? Deed("returns a freed tensor") : nothing
end

function vouch(proof::Proof)
    watched = proof.guard.tensors
    @checked_once bk_plan_vouch(context(), proof.key::UInt64, Handles(watched), length(watched)::Int32)
end

function tag_of!(proof::Proof, results::Outline)
    while true
        known = @atomic proof.results
        position = findfirst(marks -> are_identical(marks, results.marks), known)
        position === nothing || return position - 1
        @atomicreplace proof.results known => push!(copy(known), results.marks)
    end
end

"The results in a `Some`, or `nothing` if no earlier call fits the tensors and the modes."
function replay(plan::Handle, proof::Proof, inputs::Vector{Tensor})
    shapes = @atomic proof.results
    isempty(shapes) && return nothing
    room, tag = maximum(marks -> count(mark -> mark isa Slot, marks), shapes), Ref{Int64}()
    outputs = fill(C_NULL, room)
    relieve_pressure()
    @checked bk_plan_replay(context(), plan, proof.key::UInt64, Handles(inputs), length(inputs)::Int32, outputs, room::Int32, tag)
    tag[] < 0 && return nothing
    return Some{Any}(put_together!(copy((@atomic proof.results)[tag[]+1]), Tensor[adopt(each) for each in outputs if each != C_NULL]))
end
