# Optimizers, schedules and gradient scaling. Keywords are PyTorch's.

mutable struct Optimizer <: Owner
    @atomic pointer::Pointer
    snapshot::Any
    const name::Symbol
    const defaults::Attributes
    const groups::Vector{Vector{Tensor}}
    has_stepped::Bool
end

for name in (:SGD, :Adam, :AdamW, :RMSProp)
    @eval begin
        """
        `$($(QuoteNode(name)))(model, lr; hyperparameters...)` trains the model's parameters, with PyTorch's keywords and defaults.
        Without `model`, it trains that of its first `step!(optimizer, model, grads)`.
        """
        function $name(@nospecialize(model), rate::Union{Real,Nothing} = nothing; options...)
            model isa Real && rate !== nothing && refuse(:argument, "the model comes first, and then the rate")
            optimizer = new_optimizer($(QuoteNode(name)), pushfirst!(attributes(options), :lr => model isa Real ? model : rate))
            return model isa Real ? optimizer : add_group!(optimizer, model)
        end
    end
end

function new_optimizer(name::Symbol, settings::Attributes)
    pointer = @checked bk_optimizer_new(lowercase(String(name))::Cstring, new_attrs(settings), _)
    return manage(Optimizer(pointer, nothing, name, settings, Vector{Tensor}[], false))
end

"Adds the parameters of `model` as a further group, with some hyperparameters of its own."
function add_group!(optimizer::Optimizer, @nospecialize(model); options...)
    return push_group!(optimizer, require_parameters(model; replaceable = true), new_attrs(attributes(options)))
end

function push_group!(optimizer::Optimizer, group::Vector{Tensor}, overrides::Handle)
    @checked bk_optimizer_add_group(context(), optimizer, Handles(group), length(group)::Int32, overrides)
    push!(optimizer.groups, group)
    return optimizer
end

function Base.show(io::IO, optimizer::Optimizer)
    print(io, optimizer.name, "(", sum(length, optimizer.groups; init = 0), " tensors, lr = ",
          isempty(optimizer.groups) ? option(optimizer.defaults, :lr, nothing) : hyperparameter(optimizer, :lr), ")")
end

function group_code(optimizer::Optimizer, group::Integer)
    group in eachindex(optimizer.groups) || refuse(:argument, "group = ", group, " is not between 1 and ", length(optimizer.groups))
    return group - 1
end

"Clears the gradients of an optimizer's parameters, or of a model's."
zerograd!(optimizer::Optimizer) = @checked bk_optimizer_zero_grad(context(), optimizer)
zerograd!(@nospecialize model) = foreach(tensor -> grad!(tensor, nothing), parameters(model))

"""
    step!(optimizer)
    step!(optimizer, model, grads)

Updates the parameters by what `backward!` has left in them, or by the model's `grads` from [`gradient`](@ref).
"""
function step!(optimizer::Optimizer)
    isempty(optimizer.groups) &&
        refuse(:argument, "this optimizer has no model. Make it with ", optimizer.name, "(model, lr), or call step!(optimizer, model, grads)")
    require_gradients(optimizer)
    @checked_once bk_optimizer_step(context(), optimizer)
end

held_tensors(optimizer::Optimizer) = Iterators.flatten(optimizer.groups)

function has_gradient(tensor::Tensor)
    held = @checked bk_tensor_grad(context(), tensor, _)
    release(held)
    return held != C_NULL
end

"One that has trained before may sit out a step, as that of a branch does which this batch did not take."
function require_gradients(optimizer::Optimizer)
    (optimizer.has_stepped || !any(requires_grad, held_tensors(optimizer))) && return
    any(has_gradient, held_tensors(optimizer)) ||
        refuse(:autograd, "none of the optimizer's parameters has a gradient. Call backward! first, on a loss of the model that ",
               "the optimizer was made for. The result of `gradient` goes to step!(optimizer, model, grads)")
    optimizer.has_stepped = true
    return nothing
end

function step!(optimizer::Optimizer, @nospecialize(model), grads::State)
    isempty(optimizer.groups) && add_group!(optimizer, model)
    found = inventory(model)
    trained, held = unique_state(found, true), Set{Pointer}(address(each) for each in held_tensors(optimizer))
    trained.names == grads.names || refuse(:argument, "the gradients are for ", grads.names, ", but the model has ", trained.names)
    # It may train a part of the model, or the model among others.
    strangers = String[name for (name, tensor) in trained if !(address(tensor) in held)]
    isempty(strangers) || issubset(held, Set{Pointer}(address.(tensors_of(tensors_by_name(found))))) ||
        refuse(:argument, "the optimizer was made for another model, and does not hold ", join(strangers, ", "), ". Make one for this model")
    zerograd!(optimizer)
    for (name, tensor) in trained
        address(tensor) in held && grad!(tensor, grads[name])
    end
    step!(optimizer)
    zerograd!(optimizer)
end

"`adjust!(optimizer, lr; group, hyperparameters...)` changes all groups, or one. Compiled steps see the change."
function adjust!(optimizer::Optimizer, rate::Union{Real,Nothing} = nothing; group = nothing, options...)
    changes = new_attrs(pushfirst!(attributes(options), :lr => rate))
    @checked bk_optimizer_set(context(), optimizer, (group === nothing ? -1 : group_code(optimizer, group))::Int32, changes)
    return optimizer
end

"The value in force. `index` picks from one with several, such as `:betas`."
function hyperparameter(optimizer::Optimizer, name::Symbol, index::Integer = 1; group::Integer = 1)
    value = Ref{Float64}()
    @checked bk_optimizer_get(optimizer, group_code(optimizer, group)::Int32, name::Cstring, (index - 1)::Int32, value)
    return value[]
end

state(optimizer::Optimizer) = take_state(@checked bk_optimizer_state(context(), optimizer, _))

function load!(optimizer::Optimizer, source)
    with_dict(dict -> @checked(bk_optimizer_load_state(context(), optimizer, dict)), as_state(source))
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
    const settings::Attributes
    const initial_rates::Vector{Float64}
    epoch::Int
end

function Schedule(optimizer::Optimizer, kind::Symbol; options...)
    rates = [hyperparameter(optimizer, :lr; group) for group in eachindex(optimizer.groups)]
    return step!(Schedule(optimizer, kind, attributes(options), rates, -1))
end

children(::Schedule) = Parts()

function step!(schedule::Schedule)
    (; optimizer, kind), settings, rate = schedule, new_attrs(schedule.settings), Ref{Float64}()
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
mutable struct GradScaler <: Owner
    @atomic pointer::Pointer
    snapshot::Any
    const settings::Attributes
end
GradScaler(; options...) = GradScaler(attributes(options))
GradScaler(settings::Attributes) = manage(GradScaler(@checked(bk_scaler_new(context(), new_attrs(settings), _)), nothing, settings))

(scaler::GradScaler)(loss::Tensor) = adopt(@checked bk_scaler_scale(context(), scaler, loss, _))

"Divides the gradients by the scale before the step does, so that they can be clipped."
unscale!(scaler::GradScaler, optimizer::Optimizer) = @checked_once bk_scaler_unscale(context(), scaler, optimizer)

function step!(scaler::GradScaler, optimizer::Optimizer)
    require_gradients(optimizer)
    @checked_once bk_scaler_step(context(), scaler, optimizer)
end
step!(scaler::GradScaler) = @checked_once bk_scaler_update(context(), scaler)
state(scaler::GradScaler) = take_state(@checked bk_scaler_state(scaler, _))
load_target(scaler::GradScaler) = state(scaler)
