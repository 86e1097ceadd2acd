# Optimizers, schedules and gradient scaling. Keywords are PyTorch's.

struct Optimizer
    handle::Handle
    name::Symbol
    groups::Vector{Vector{Tensor}}
end

for (name, kind) in ((:SGD, "sgd"), (:Adam, "adam"), (:AdamW, "adamw"), (:RMSProp, "rmsprop"))
    @eval begin
        "`$($(QuoteNode(name)))(model, lr; hyperparameters...)` trains the model's parameters, with PyTorch's keywords and defaults."
        function $name(@nospecialize(model), rate::Union{Real,Nothing} = nothing; options...)
            return new_optimizer($(QuoteNode(name)), $kind, model, pushfirst!(attributes(options), :lr => rate))
        end
    end
end

function new_optimizer(name::Symbol, kind::String, @nospecialize(model), settings::Attributes)
    handle = Handle(@checked bk_optimizer_new(kind::Cstring, new_attrs(settings), _))
    return add_group!(Optimizer(handle, name, Vector{Tensor}[]), model)
end

"Adds the parameters of `model` as a further group, with some hyperparameters of its own."
function add_group!(optimizer::Optimizer, @nospecialize(model); options...)
    group, overrides = require_parameters(model), new_attrs(attributes(options))
    @checked bk_optimizer_add_group(context(), optimizer.handle, Handles(group), length(group)::Int32, overrides)
    push!(optimizer.groups, group)
    return optimizer
end

function Base.show(io::IO, optimizer::Optimizer)
    print(io, optimizer.name, "(", sum(length, optimizer.groups), " tensors, lr = ", hyperparameter(optimizer, :lr), ")")
end

children(::Optimizer) = Parts() # its parameters belong to the model

function group_code(optimizer::Optimizer, group::Integer)
    group in eachindex(optimizer.groups) || refuse(:argument, "group = ", group, " is not between 1 and ", length(optimizer.groups))
    return group - 1
end

"Clears the gradients of an optimizer's parameters, or of a model's."
zerograd!(optimizer::Optimizer) = @checked bk_optimizer_zero_grad(context(), optimizer.handle)
zerograd!(@nospecialize model) = foreach(tensor -> grad!(tensor, nothing), parameters(model))

"""
    step!(optimizer)
    step!(optimizer, model, grads)

Updates the parameters by what `backward!` has left in them, or by the model's `grads` from [`gradient`](@ref).
"""
step!(optimizer::Optimizer) = @checked_once bk_optimizer_step(context(), optimizer.handle)

function step!(optimizer::Optimizer, @nospecialize(model), grads::State)
    trained = unique_state(model, true)
    trained.names == grads.names || refuse(:argument, "the gradients are for ", grads.names, ", but the model has ", trained.names)
    zerograd!(optimizer)
    foreach(((name, tensor),) -> grad!(tensor, grads[name]), trained)
    step!(optimizer)
    zerograd!(optimizer)
end

"`adjust!(optimizer, lr; group, hyperparameters...)` changes all groups, or one. Compiled steps see the change."
function adjust!(optimizer::Optimizer, rate::Union{Real,Nothing} = nothing; group = nothing, options...)
    changes = new_attrs(pushfirst!(attributes(options), :lr => rate))
    @checked bk_optimizer_set(context(), optimizer.handle, (group === nothing ? -1 : group_code(optimizer, group))::Int32, changes)
    return optimizer
end

"The value in force. `index` picks from one with several, such as `:betas`."
function hyperparameter(optimizer::Optimizer, name::Symbol, index::Integer = 1; group::Integer = 1)
    value = Ref{Float64}()
    @checked bk_optimizer_get(optimizer.handle, group_code(optimizer, group)::Int32, name::Cstring, (index - 1)::Int32, value)
    return value[]
end

state(optimizer::Optimizer) = take_state(@checked bk_optimizer_state(context(), optimizer.handle, _))

function load!(optimizer::Optimizer, source)
    with_dict(dict -> @checked(bk_optimizer_load_state(context(), optimizer.handle, dict)), as_state(source))
    return optimizer
end

held_gradients(model) = Tensor[held for held in grad.(parameters(model)) if held !== nothing]

"Scales the model's gradients to a total `p`-norm of at most `most`, and gives the norm that they had."
clipnorm!(model, most::Real, p::Real = 2) = nograd(() -> call("clip_grad_norm", held_gradients(model)...; max_norm = most, norm_type = p))

"Limits each of the model's gradients to within `most` of zero."
clipvalue!(model, most::Real) = (nograd(() -> call_outputs("clip_grad_value", 0, held_gradients(model)...; clip_value = most)); nothing)

"""
    Schedule(optimizer, kind; settings...)

Each `step!(schedule)` moves the learning rates on. The kinds are `:step` (`step_size`, `gamma`), `:multi_step` (`milestones`,
`gamma`), `:exponential` (`gamma`) and `:cosine` (`T_max`, `eta_min`).
"""
mutable struct Schedule
    const optimizer::Optimizer
    const kind::Symbol
    const settings::Handle
    const initial_rates::Vector{Float64}
    epoch::Int
end

function Schedule(optimizer::Optimizer, kind::Symbol; options...)
    rates = [hyperparameter(optimizer, :lr; group) for group in eachindex(optimizer.groups)]
    return step!(Schedule(optimizer, kind, new_attrs(attributes(options)), rates, -1))
end

function step!(schedule::Schedule)
    (; optimizer, kind, settings), rate = schedule, Ref{Float64}()
    for (group, initial) in enumerate(schedule.initial_rates)
        current = hyperparameter(optimizer, :lr; group)
        @checked bk_schedule_rate(kind::Cstring, settings, (schedule.epoch + 1)::Int64, initial::Float64, current::Float64, rate)
        adjust!(optimizer, rate[]; group)
    end
    schedule.epoch += 1
    return schedule
end

"""
    GradScaler(; init_scale, growth_factor, backoff_factor, growth_interval)

For training in `Float16`: `backward!(scaler(loss))`, `step!(scaler, optimizer)`, and then `step!(scaler)` to adapt the scale.
"""
struct GradScaler
    handle::Handle
end
GradScaler(; options...) = GradScaler(Handle(@checked bk_scaler_new(context(), new_attrs(attributes(options)), _)))

(scaler::GradScaler)(loss::Tensor) = adopt(@checked bk_scaler_scale(context(), scaler.handle, loss, _))

"Divides the gradients by the scale before the step does, so that they can be clipped."
unscale!(scaler::GradScaler, optimizer::Optimizer) = @checked_once bk_scaler_unscale(context(), scaler.handle, optimizer.handle)

step!(scaler::GradScaler, optimizer::Optimizer) = @checked_once bk_scaler_step(context(), scaler.handle, optimizer.handle)
step!(scaler::GradScaler) = @checked_once bk_scaler_update(context(), scaler.handle)
state(scaler::GradScaler) = take_state(@checked bk_scaler_state(scaler.handle, _))
