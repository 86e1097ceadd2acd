# A compiled call while its Julia code runs and the library defers its kernels.
#
# The library has to store each tensor that is still held when the kernels run, which keeps it from fusing them. So the
# temporaries that merely await Julia's collector are released first.

"Storing this many bytes takes about as long as a young collection."
const BYTES_WORTH_COLLECTING = 256 << 10
const BYTES_PER_KERNEL = 16 << 10 # what a kernel that is not fused costs besides

mutable struct Deferral
    const made::Vector{WeakRef}           # the tensors since kernels last ran
    collections::Int                      # how many the process had seen by then
    const aged_calls::Threads.Atomic{Int} # of this function, that a young collection could not clear
    is_vouched::Bool                      # the library expects no array that it shares to change
    has_shared::Bool                      # it shared an array, and so withdrew that promise
    ran_earlier_rule::Bool                # a custom gradient from before the call, which no survey has seen
    stack::Union{Vector,Nothing}          # where it first read a value or shared an array
end

function Deferral(aged_calls::Threads.Atomic{Int}, is_vouched::Bool, stack::Union{Vector,Nothing})
    return Deferral(WeakRef[], collection_count(), aged_calls, is_vouched, false, false, stack)
end

note_stack!(call::Deferral) = call.is_vouched && call.stack === nothing && (call.stack = backtrace())

collection_count() = Int(Base.gc_num().pause)

held_tensors(call::Deferral) = Tensor[tensor for tensor in Any[each.value for each in call.made] if tensor isa Tensor && !is_freed(tensor)]

"Frees what the call has made, where that is proven to be out of reach."
function free_temporaries!(call::Deferral, results::Vector{Tensor})
    kept = Base.IdSet{Tensor}(results)
    foreach(tensor -> tensor in kept || free!(tensor), held_tensors(call))
    empty!(call.made)
    return nothing
end

# Not inlined, so that no tensor stays on the stack during the collection.
@noinline function is_worth_collecting(call::Deferral, results::Vector{Tensor})
    bytes, kept = 0, Base.IdSet{Tensor}(results)
    for tensor in held_tensors(call)
        tensor in kept && continue
        requires_grad(tensor) && return true # its history may hold any amount
        bytes += BYTES_PER_KERNEL + length(tensor) * sizeof(Float32)
        bytes >= BYTES_WORTH_COLLECTING && return true
    end
    return false
end

"Lets the collector find the dead ones among the tensors that the call has made."
function collect_temporaries!(call::Deferral, results::Vector{Tensor})
    # What has lived through two collections is found only by a full one. That takes longer than most steps, so it gets
    # rarer each time. Without it a few more tensors are stored.
    has_aged = collection_count() - call.collections >= 2
    is_worth_collecting(call, results) && GC.gc(false)
    has_aged && is_worth_collecting(call, results) && ispow2(Threads.atomic_add!(call.aged_calls, 1) + 1) && GC.gc(true)
    empty!(call.made)
    call.collections = collection_count()
    return nothing
end

"Comes before each call that makes the library run the deferred kernels, with the tensors that it reads."
function prepare_split(read::Tensor...)
    call = context().deferral
    call === nothing && return
    note_stack!(call)
    collect_temporaries!(call, Tensor[read...])
end

"Runs the kernels that a compiled call has deferred so far."
run_deferred() = (prepare_split(); @checked_once bk_plan_split(context()))

is_vouched() = (call = context().deferral; call !== nothing && call.is_vouched)

"Comes before an array is shared with the library. Julia code may change it while kernels that read it are still deferred."
function prepare_sharing()
    is_vouched() || return
    call = context().deferral
    call.has_shared = true
    doubt!(call)
end

"Comes before the rule of a custom gradient, whose function ran in the call `noted_in`."
function prepare_rule(noted_in::Union{Deferral,Nothing})
    call = context().deferral
    (call === nothing || call === noted_in) && return
    call.ran_earlier_rule = true
    call.is_vouched && doubt!(call)
end

function doubt!(call::Deferral)
    note_stack!(call)
    call.is_vouched = false
    @checked_once bk_plan_doubt(context())
end
