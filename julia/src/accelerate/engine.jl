# Runs a framework's model as a plan. Its Julia code runs on every call, on a copy that has tensors for arrays. So the model stays
# the only holder of its weights and settings, and nothing here can go stale.

"Where a model runs. What it has learnt is in `RECORDS`, so that a model can be copied and saved like any other."
mutable struct Engine
    const device::Device
    const is_part::Bool # of a model that its framework runs
end
Engine(place::Device) = Engine(place, false)

mutable struct Record
    const lock::ReentrantLock
    const plan::Handle
    const refusals::Dict{Any,String} # by the types and sizes of a call
    const parts::Dict{Any,Engine}    # for a model that runs in parts, by their places in it
    rules::Pair{Any,Any}             # the last search for gradient rules, and what it found
    kind::String
    has_run::Bool
    reason::Union{String,Nothing}    # why the last call did not run as a whole
    last_parts::Vector{Any}
end

const RECORDS = WeakKeyDict{Engine,Record}()

function record_of(engine::Engine)
    return get!(RECORDS, engine) do
        Record(ReentrantLock(), Handle(@checked bk_plan_new(_)), Dict(), Dict(), nothing => nothing, "", false, nothing, Any[])
    end
end

"A call that has run. `results` has the value in `copy`."
struct Run
    mirror::Mirror
    call::Reflection # of the model, and of the inputs with the keywords
    results::Reflection
end

"A call that cannot run as a whole."
struct Refusal
    signature::Any
    reason::String
end

const MOST_REFUSALS = 256

sizes_in(@nospecialize value) = value isa AbstractArray ? size(value) : value isa Tuple ? Any[sizes_in(each) for each in value] : nothing

"""
    attempt(engine, model, inputs, options, rule_functions)

Runs `model(inputs...; options...)`, and gives a `Run`. Or it changes nothing, and gives a `Refusal`. `rule_functions` is
`nothing` outside a gradient, and else those to which the user may have added gradient rules.
"""
function attempt(engine::Engine, @nospecialize(model), @nospecialize(inputs::Tuple), @nospecialize(options::NamedTuple),
                 @nospecialize rule_functions::Union{Tuple,Nothing})
    record, mirror = record_of(engine), Mirror(engine.device, rule_functions !== nothing)
    signature = (typeof(model), typeof(inputs), sizes_in(inputs), typeof(options), mirror.differentiating)
    isempty(record.kind) && (record.kind = kind_of(model))
    known = @lock record.lock get(record.refusals, signature, nothing)
    known === nothing || return Refusal(signature, known)
    try
        parts = Reflection[reflect!(mirror, model, false), reflect!(mirror, inputs, true), reflect!(mirror, options, true)]
        mirror.differentiating && require_no_rules(record, mirror, rule_functions)
        run = run_mirrored(record.plan, mirror, Reflection((model, inputs, options), nothing, parts))
        record.has_run, record.reason = true, nothing
        return run
    catch cause
        is_fatal = cause isa BrikiError ? cause.code in (:memory, :device) : cause isa Union{InterruptException,OutOfMemoryError}
        is_fatal && rethrow()
        rewind_generators!(mirror)
        return Refusal(signature, cause isa BrikiError ? cause.message : first(split(sprint(showerror, cause; context = :limit => true), '\n')))
    end
end

"Comes after the framework has run the call. If that fails too, the input was at fault and says nothing about the model."
function accept!(engine::Engine, refusal::Refusal)
    record = record_of(engine)
    @lock record.lock begin
        length(record.refusals) < MOST_REFUSALS || empty!(record.refusals)
        record.reason = record.refusals[refusal.signature] = refusal.reason
    end
    return nothing
end

function require_no_rules(record::Record, mirror::Mirror, rule_functions::Tuple)
    search, known = (Base.get_world_counter(), Set{DataType}(mirror.types)), record.rules
    known.first == search || (known = record.rules = Pair{Any,Any}(search, find_gradient_rule(mirror.types, rule_functions)))
    known.second === nothing || refuse(:autograd, known.second)
end

function run_mirrored(plan::Handle, mirror::Mirror, call::Reflection)
    model, inputs, options = (part.copy for part in call.parts)
    written() = Source[source for source in values(mirror.sources) if source.written !== nothing]
    value = planned(plan, mirror.tensors) do
        given = mirror.differentiating ? differentiating(() -> model(inputs...; options...)).first : nograd(() -> model(inputs...; options...))
        foreach(require_unchanged, call.parts)
        given => result_tensors!(Tensor[source.written for source in written()], given)
    end
    results = results_on_host(value)
    for (array, values) in [source.array => read_values(source.written) for source in written()]
        copyto!(array, values)
    end
    return Run(mirror, call, results)
end

"Calls `f` with its kernels deferred. It gives a value and the tensors to keep, and must not write to the memory of `inputs`."
function planned(f, plan::Handle, inputs::Vector{Tensor})
    own = context()
    own.deferral === nothing || return f().first
    call = Deferral(Threads.Atomic{Int}(0), true, Any[])
    @checked bk_plan_enter(own, plan, Handles(inputs), length(inputs)::Int32)
    try
        @checked_once bk_plan_vouch(own, 0::UInt64, C_NULL, 0::Int32) # so that it reads the arrays in place
        own.deferral = call
        value, kept = f()
        free_temporaries!(call, kept)
        leave(call, -1, Tensor[])
        return value
    catch
        release(@ccall libbriki.bk_plan_abort(own.handle::Pointer)::Pointer)
        rethrow()
    finally
        own.deferral = nothing
    end
end

"The value of a call outside a gradient, after which its tensors are of no use."
function finish!(run::Run)
    free_results(results::Reflection) = results.original isa Tensor ? free!(results.original) : foreach(free_results, results.parts)
    free_results(run.results)
    foreach(free!, run.mirror.tensors)
    return run.results.copy
end

"""
    pull_back(run, tangent; unpack, finish)

The gradients of the model, the inputs and the keywords, given that of the result. It may be called again. `unpack` and `finish`
are for [`collect_seeds!`](@ref) and [`structured_gradient`](@ref).
"""
function pull_back(run::Run, @nospecialize(tangent); unpack = identity, finish = (_, grad, _) -> grad)
    seeds, sources = collect_seeds!(Pair{Tensor,Any}[], unpack, run.results, tangent), run.mirror.tensors
    grads = IdDict{Tensor,Any}()
    isempty(seeds) || store_gradients!(grads, seeds, sources, run.mirror.place)
    return Tuple(Any[structured_gradient(finish, part, grads) for part in run.call.parts])
end

function store_gradients!(grads::IdDict{Tensor,Any}, seeds::Vector{Pair{Tensor,Any}}, sources::Vector{Tensor}, place::Device)
    roots = Tensor[root for (root, _) in seeds]
    like_root(root, seed) = reshape(convert(Array{eltype(root)}, seed isa Number ? fill(seed) : seed), size(root))
    given = Tensor[as_tensor(like_root(root, seed), place) for (root, seed) in seeds]
    arrays = Any[place == cpu() && ndims(source) > 1 ? Array{eltype(source)}(undef, size(source)) : nothing for source in sources]
    targets = Tensor[array === nothing ? similar(source) : share_or_upload(array, place) for (array, source) in zip(arrays, sources)]
    reached = zeros(Int32, length(sources))
    @checked_once bk_gradients_into(context(), Handles(roots), Handles(given), length(roots)::Int32, Handles(sources),
                                    length(sources)::Int32, RETAIN_GRAPH::Int32, Handles(targets), reached)
    for i in eachindex(sources)
        reached[i] == 0 || (grads[sources[i]] = arrays[i] === nothing ? on_host(targets[i]) : arrays[i])
    end
    foreach(free!, [given; targets])
end

"Calls the model in Briki if it can, and else in parts. The extension for Zygote does the same with a gradient."
function run_model(engine::Engine, @nospecialize(model), @nospecialize(inputs::Tuple), @nospecialize options::NamedTuple)
    any(input -> input isa Traced, inputs) && return model(inputs...; options...)
    outcome = attempt(engine, model, inputs, options, nothing)
    outcome isa Run && return finish!(outcome)
    value = run_in_parts(engine, model, inputs, options)
    accept!(engine, outcome)
    return value
end
