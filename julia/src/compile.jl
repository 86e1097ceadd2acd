# `compile`: the Julia code runs as it would eagerly, while the library defers its kernels and runs them as a plan. Where that
# code is proven to do the same each time, later calls skip it.

mutable struct Compiled <: Function
    const f::Any
    const device::Device
    const plan::Handle
    const aged_calls::Threads.Atomic{Int}
    @atomic proofs::Vector{Proof} # the newest first; like `logs` it is replaced, never changed
    @atomic logs::Vector{WeakRef} # arguments that came as empty vectors and were filled
    @atomic obstacle::Any         # why the Julia code last ran, or `nothing` if it need not again
    skips::Int                    # how many calls have skipped it. Tasks may race for this
end

"""
    compile(f; device)

Makes a whole training step, a function or a model run with its kernels fused. A call does what `f` does, whatever that reads,
writes or draws. It skips the Julia code where that is proven to change nothing: see [`explain`](@ref).

Numeric arrays among the arguments become tensors on `device`: by default that of the layers or tensors which `f` holds, or else
`"auto"`. Those in a struct, a `Dict` or a `Ref` stay as they are.
"""
function compile(@nospecialize(f); device = nothing)
    place = device !== nothing ? device : isempty(leaves(f)) ? "auto" : device_of_arguments(Any[f])
    return Compiled(f, Briki.device(place), Handle(@checked bk_plan_new(_)), Threads.Atomic{Int}(0), Proof[], WeakRef[],
                    "it has not been called yet", 0)
end

children(compiled::Compiled) = Part["" => compiled.f]
Base.show(io::IO, compiled::Compiled) = print(io, "compile(", repr(compiled.f), ")")
Base.show(io::IO, ::MIME"text/plain", compiled::Compiled) = show(io, compiled)
Base.deepcopy_internal(compiled::Compiled, seen::IdDict) = compile(Base.deepcopy_internal(compiled.f, seen); compiled.device)

function (compiled::Compiled)(@nospecialize(arguments...); options...)
    is_exporting() && return compiled.f(arguments...; options...)
    return run_compiled(compiled, (arguments, values(options)))
end

call_with(@nospecialize(f), @nospecialize passed) = isempty(passed[2]) ? f(passed[1]...) : f(passed[1]...; passed[2]...)

function run_compiled(compiled::Compiled, @nospecialize given)
    substitution = Substitution(compiled.device, @atomic compiled.logs)
    passed = substitute!(substitution, given)
    foreach(known -> note_input(known.original), substitution.stand_ins)
    result, was_skipped = try
        context().deferral === nothing ? replay_or_run(compiled, passed) : Pair{Any,Bool}(call_with(compiled.f, passed), false)
    finally
        write_back(substitution)
        note_logs!(compiled, substitution.empty_vectors)
    end
    was_skipped && free_stand_ins!(substitution)
    return result
end

"A vector that the function appends to must not become a tensor once it has elements."
function note_logs!(compiled::Compiled, were_empty::Vector{Any})
    for vector in were_empty
        isempty(vector) || @atomic compiled.logs = push!(filter(log -> log.value !== nothing, @atomic compiled.logs), WeakRef(vector))
    end
end

function replay_or_run(compiled::Compiled, @nospecialize passed)
    arguments = Outline(passed)
    proof = find_proof(compiled, arguments)
    replayed = proof === nothing ? nothing : replay(compiled.plan, proof, arguments.tensors)
    replayed === nothing && return Pair{Any,Bool}(run_deferring(compiled, proof, passed, arguments), false)
    compiled.skips += 1
    @atomic compiled.obstacle = nothing
    return Pair{Any,Bool}(something(replayed), true)
end

"A proof that holds now, or `nothing`."
function find_proof(compiled::Compiled, arguments::Outline)
    proofs, obstacle = @atomic(compiled.proofs), nothing
    for proof in proofs
        is_for(proof, arguments) || continue
        found = objection(proof)
        found === nothing && return proof
        obstacle = @something obstacle found
    end
    isempty(proofs) || @atomic compiled.obstacle = @something obstacle "an argument other than a tensor changes between calls"
    return may_survey(compiled) ? add_proof!(compiled, arguments) : nothing
end

"A survey takes milliseconds, so the library spaces them out while they lead nowhere."
may_survey(compiled::Compiled) = @ccall(libbriki.bk_plan_may_watch(compiled.plan::Pointer)::Int32) != 0

has_key(plan::Handle, proof::Proof) = @ccall(libbriki.bk_plan_has_key(plan::Pointer, proof.key::UInt64)::Int32) != 0

function add_proof!(compiled::Compiled, arguments::Outline)
    @checked bk_plan_count_watch(compiled.plan)
    keep_proofs!(compiled, filter(may_recur, @atomic compiled.proofs))
    proof = try
        Proof(compiled.f, arguments)
    catch cause
        cause isa Unprovable || rethrow()
        @atomic compiled.obstacle = cause.blame
        return nothing
    end
    obstacle = objection(proof)
    obstacle === nothing || (@atomic compiled.obstacle = obstacle; return nothing)
    key = Ref{UInt64}()
    @checked_once bk_plan_new_key(context(), compiled.plan, key)
    proof.key = key[]
    keep_proofs!(compiled, pushfirst!(filter(each -> has_key(compiled.plan, each), @atomic compiled.proofs), proof))
    return proof
end

function keep_proofs!(compiled::Compiled, kept::Vector{Proof})
    for proof in @atomicswap compiled.proofs = kept
        proof in kept || @checked bk_plan_forget(context(), compiled.plan, proof.key::UInt64)
    end
end

@noinline function run_deferring(compiled::Compiled, proof::Union{Proof,Nothing}, @nospecialize(passed), arguments::Outline)
    own, generator = context(), copy(Random.default_rng())
    call = proof === nothing ? Deferral(compiled.aged_calls, false, nothing) : Deferral(compiled.aged_calls, !proof.shares_arrays, proof.stack)
    @checked bk_plan_enter(own, compiled.plan, Handles(arguments.tensors), length(arguments.tensors)::Int32)
    try
        call.is_vouched && vouch(proof)
        own.deferral = call
        result = call_with(compiled.f, passed)
        results = Outline(result)
        if proof === nothing
            collect_temporaries!(call, results.tensors)
            leave(call, -1, Tensor[])
        else
            obstacle = finish_proof!(proof, call, escape(proof, call, arguments, Outline(passed), results), results, generator)
            @atomic compiled.obstacle = obstacle
            # One that the call itself breaks would hold on to the objects from before it.
            obstacle isa Blame && keep_proofs!(compiled, filter(may_recur, @atomic compiled.proofs))
        end
        return result
    catch
        release(@ccall libbriki.bk_plan_abort(own.handle::Pointer)::Pointer) # the first error is the one to report
        rethrow()
    finally
        own.deferral = nothing
    end
end

"Ends a call whose code was surveyed, and gives the reason why it cannot be replayed, or `nothing`."
function finish_proof!(proof::Proof, call::Deferral, @nospecialize(escaped), results::Outline, generator::Random.AbstractRNG)
    escaped === nothing ? free_temporaries!(call, results.tensors) : collect_temporaries!(call, results.tensors)
    proof.stack = call.stack
    proof.shares_arrays |= call.has_shared
    obstacle = escaped !== nothing ? escaped :
               generator != Random.default_rng() ? Blame(something(proof.draw, Origin(nothing, 0, :rand)), "draws from Julia's generator") :
               proof.shares_arrays ? Deed("shares the memory of an array that is no argument", call.stack) : nothing
    obstacle === nothing && return leave(call, tag_of!(proof, results), results.tensors)
    leave(call, -1, Tensor[])
    return obstacle
end

"Runs the deferred kernels, and gives the library's reason why the call cannot be replayed, or `nothing`."
function leave(call::Deferral, tag::Int, results::Vector{Tensor})
    obstacle = Ref{Ptr{UInt8}}()
    @checked_once bk_plan_leave(context(), tag::Int64, Handles(results), length(results)::Int32, obstacle)
    return obstacle[] == C_NULL ? nothing : Deed(unsafe_string(obstacle[]), call.stack)
end

"Whether calls skip their Julia code and if not why, and each plan's kernels with algorithm, time, share of peak and memory."
function explain(compiled::Compiled)
    heading, plans = split(take_text(@checked bk_plan_explain(context(), compiled.plan, _)), '\n'; limit = 2)
    obstacle = @atomic compiled.obstacle
    verdict = obstacle === nothing ? "skipped" : "runs, because " * reason(obstacle, compiled.f)
    return Text(string(heading, "\nhost code: ", verdict, "\n", plans))
end

"Makes every compiled function run its Julia code again on its next call. No result depends on that."
recapture!() = @ccall libbriki.bk_plans_notify(0::UInt64)::Cvoid
