# Each task has a context of its own, which holds its modes. All share one random generator.

mutable struct Context
    const handle::Handle
    deferral::Union{Nothing,Deferral} # inside a compiled call
    exporting::Bool                   # inside `save_onnx`, where tensors have no values
    differentiating::Bool             # inside `gradient`
    const inputs::Base.IdSet{Any}     # the arrays that layers have been given in there
end

const FIRST_CONTEXT = Ref{Handle}()

"A null `sibling` gives it a random generator of its own."
Context(sibling) = Context(Handle(@checked bk_context_new(sibling, _)), nothing, false, false, Base.IdSet{Any}())

context() = get!(() -> Context(FIRST_CONTEXT[]), task_local_storage(), :briki_context)::Context
with_context(f, other::Context) = task_local_storage(f, :briki_context, other)

Base.cconvert(::Type{Pointer}, context::Context) = context.handle

is_exporting() = context().exporting

const MODES = [:grad, :autocast_cpu, :autocast_cuda, :tf32, :deterministic, :winograd, :workspace_limit, :capturing, :flops,
               :deferring, :threads]

function mode_code(name::Symbol)
    position = findfirst(==(name), MODES)
    position === nothing && refuse(:argument, "there is no mode :", name, ". Choose from ", join(MODES, ", "))
    return position - 1
end

"One of this task's modes, as an integer: `BK_MODE_TF32` is `:tf32`."
function mode(name::Symbol)
    value = Ref{Int64}()
    @checked bk_context_get(context(), mode_code(name)::Int32, value)
    return value[]
end

"Sets one of this task's modes, as in `mode!(:tf32, true)`."
mode!(name::Symbol, value::Integer) = @checked bk_context_set(context(), mode_code(name)::Int32, value::Int64)

"Calls `f` with a mode changed."
function withmode(@nospecialize(f), name::Symbol, value::Integer)
    before = mode(name)
    mode!(name, value)
    try
        return f()
    finally
        mode!(name, before)
    end
end

"Calls `f` without noting anything for gradients."
nograd(@nospecialize f) = withmode(f, :grad, false)

"""
    autocast(f, T = Briki.BFloat16)

Calls `f` with convolutions and matrix products in `T`, which may also be `Float16`, or `nothing` for neither.
"""
function autocast(@nospecialize(f), T::Union{Type,Nothing} = BFloat16)
    code = T === nothing ? 0 : type_code(T)
    return withmode(() -> withmode(f, :autocast_cuda, code), :autocast_cpu, code)
end

"Seeds the library's generator, which draws initial weights, dropout, and `rand(device, ...)`."
seed!(seed::Integer, draws::Integer = 0) = @checked bk_random_set(context(), (seed % UInt64)::UInt64, draws::UInt64)

"The `(seed, draws)` that `seed!` can restore."
function random_state()
    seed, draws = Ref{UInt64}(), Ref{UInt64}()
    @checked bk_random_get(context(), seed, draws)
    return seed[], draws[]
end
