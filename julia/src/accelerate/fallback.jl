# A model that cannot run as a whole stays with its framework, and each of its parts gets the same chance.

"The framework's own layers that do nothing with their parts but call them."
const CONTAINERS = (:Parallel, :SkipConnection, :Maxout, :PairwiseFusion, :BranchLayer, :RepeatedLayer)

"Zygote differentiates this and its methods for chains, so they call nothing but `run_model` and what the extension has rules for."
run_in_parts(engine::Engine, model, inputs::Tuple, options::NamedTuple) = with_accelerated_parts(engine, model)(inputs...; options...)

part_engine(engine::Engine, record::Record, @nospecialize place) = @lock record.lock get!(() -> Engine(engine.device, true), record.parts, place)

"The runs of a chain's layers, each with its engine. Neighbours that have always run in Briki are joined."
function chain_runs(engine::Engine, count::Int)
    record, runs = record_of(engine), UnitRange{Int}[]
    is_fit(i) = (part = record_of(part_engine(engine, record, i:i)); part.has_run && isempty(part.refusals))
    for i in 1:count
        joins = i > 1 && is_fit(i - 1) && is_fit(i) && length(last(runs)) + 1 < count
        push!(runs, (joins ? first(pop!(runs)) : i):i)
    end
    record.last_parts = Any[runs...]
    return [(run, part_engine(engine, record, run)) for run in runs]
end

"`layer` with an engine if it is a layer, and else `nothing`."
function wrap_layer(@nospecialize(layer), engine::Engine)
    layer isa Union{Function,Tuple,NamedTuple,AbstractArray} && return nothing
    return holds_any(is_float_array, layer) && !isempty(methods(layer)) ? Accelerated(unwrapped(layer), engine) : nothing
end

"The model with the layers in its fields accelerated, where its code cannot tell. Gradients have the same structure for both."
function with_accelerated_parts(engine::Engine, @nospecialize model)
    record, T = record_of(engine), typeof(model)
    places = record.last_parts = Any[]
    ismutable(model) && return model # a copy would lose what the call changes
    is_user_code(T.name.module) || nameof(T) in CONTAINERS || return model
    reach = Reach([T])
    function replace_layers(@nospecialize(holder), path::String)
        parts = contents(holder)
        parts === nothing && return holder
        for (i, name) in enumerate(part_names(holder))
            part, place, before = parts[i], joined(path, string(name)), length(places)
            wrapped = part isa Union{Tuple,NamedTuple,Array} ? replace_layers(part, place) : wrap_layer(part, part_engine(engine, record, place))
            (wrapped === nothing || wrapped === part) && continue
            part isa Union{Tuple,NamedTuple,Array} || (may_look_at_type(reach, part, wrapped) ? continue : push!(places, place))
            parts[i] = wrapped
            with_contents(holder, parts) === nothing && (parts[i] = part; resize!(places, before))
        end
        return are_identical(parts, contents(holder)) ? holder : with_contents(holder, parts)
    end
    return replace_layers(model, "")
end

"Writes a line for the model and one for each of its parts, and gives the records of those that run in Briki."
function describe!(lines::Vector{String}, engine::Engine, indent::String, title::String)
    record = record_of(engine)
    heading = string(indent, title, record.kind)
    if record.reason === nothing
        push!(lines, record.has_run ? "$heading: runs in Briki on $(engine.device)" : "$heading$(isempty(record.kind) ? "" : ": ")has not run yet")
        return record.has_run ? [title => record] : Pair{String,Record}[]
    end
    is_chain = !isempty(record.last_parts) && first(record.last_parts) isa UnitRange
    push!(lines, is_chain ? "$heading: runs in parts" : "$heading: stays with its framework, because $(record.reason)")
    label(place) = place isa String ? "$place, " : length(place) == 1 ? "layer $(only(place)), " : "layers $place, "
    found = [describe!(lines, record.parts[place], indent * "  ", label(place)) for place in record.last_parts]
    return reduce(vcat, found; init = Pair{String,Record}[])
end

function explain(engine::Engine; kernels::Bool = false)
    lines = String[]
    for (title, record) in describe!(lines, engine, "", "")
        kernels && push!(lines, "", title * record.kind * ": " * take_text(@checked bk_plan_explain(context(), record.plan, _)))
    end
    return Text(join(lines, '\n'))
end
