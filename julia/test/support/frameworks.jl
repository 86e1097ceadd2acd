# Comparing an accelerated model with the same one in its framework.

"The floating arrays of a model, a state or a gradient by their paths. A gradient that is missing counts as zero."
function arrays_by_path(@nospecialize value)
    found = Dict{String,Any}()
    Briki.map_arrays((path, array) -> found[path] = array, value isa AbstractFloat ? [value] : value)
    return found
end

function agree(@nospecialize(actual), @nospecialize(expected); rtol = 1e-9)
    ours, theirs = arrays_by_path(actual), arrays_by_path(expected)
    agrees(path) = !haskey(ours, path) ? iszero(theirs[path]) :
                   !haskey(theirs, path) ? iszero(ours[path]) : eltype(ours[path]) === eltype(theirs[path]) && same(ours[path], theirs[path]; rtol)
    differing = filter(!agrees, union(keys(ours), keys(theirs)))
    isempty(differing) || println("# they differ at ", join(repr.(differing), ", "))
    return isempty(differing)
end

runs_whole(fast) = (report = string(Briki.explain(fast)); occursin(Regex("^.*: runs in Briki on $DEVICE\$"), report) || (println("# ", report); false))

"A gradient in which each element differs."
seed_for(@nospecialize y) = Briki.map_arrays((_, array) -> reshape(cos.(1:length(array)), size(array)), y)

"The value, and the gradients of `f` and its inputs. It goes without a loss, so that Zygote has little to compile."
function zygote_results(zygote::Module, @nospecialize(f), @nospecialize(inputs...); seed = seed_for)
    value, back = zygote._pullback(zygote.Context(), f, inputs...)
    return value, plain_gradient(zygote, back(seed(value)))
end

function plain_gradient(zygote::Module, @nospecialize given)
    given isa Ref && return plain_gradient(zygote, given[])
    given isa zygote.ChainRulesCore.AbstractThunk && return plain_gradient(zygote, zygote.ChainRulesCore.unthunk(given))
    grad = zygote.wrap_chainrules_output(given)
    grad isa AbstractArray{<:Number} && return collect(grad)
    inside = grad isa Union{Tuple,NamedTuple,Array} ? Briki.contents(grad) : nothing
    return inside === nothing ? grad : Briki.with_contents(grad, Any[plain_gradient(zygote, each) for each in inside])
end

"Zygote misreads a method that has been interpreted."
stop_interpreting() = @ccall jl_set_module_compile((@__MODULE__)::Any, 1::Cint)::Cvoid

"With a gradient as well as without."
function always_ran_whole(fast)
    refusals = Briki.record_of(Briki.engine_of(fast)).refusals
    foreach(reason -> println("# ", reason), values(refusals))
    return isempty(refusals)
end
