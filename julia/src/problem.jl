# A network's loss as a function of one flat vector. The NLPModels extension only adds the type and the counters.

needs_nlpmodels(arguments...; options...) = refuse(:argument, "BrikiNLPModel and BrikiNLSModel need `using NLPModels` first")

"""
    BrikiNLPModel(model, train, test = train; loss_f = logitcrossentropy, lvar = -Inf, uvar = Inf)

An `AbstractNLPModel` whose variables are the model's parameters, and whose objective is `loss_f(model(x), y)` on the current
minibatch. `train` and `test` iterate over pairs `(x, y)`. A bound is a number, or a vector like `vector_params`. It needs
`using NLPModels`.
"""
BrikiNLPModel = needs_nlpmodels # until the extension puts its type here, whose supertype is NLPModels'

"A place in an iterator of minibatches."
mutable struct Cursor
    const batches::Any
    const device::Device
    current::Tuple{Any,Any}
    position::Any
    Cursor(batches, place::Device) = rewind!(new(batches, place))
end

function on_device(batch, place::Device)
    batch isa Union{Tuple,NamedTuple,Pair} && length(batch) == 2 || refuse(:argument, "a minibatch is a pair (x, y), not a ", typeof(batch))
    return place((batch[1], batch[2]))
end

function move_to!(cursor::Cursor, step)
    cursor.current, cursor.position = on_device(step[1], cursor.device), step[2]
    return cursor
end

function rewind!(cursor::Cursor)
    step = iterate(cursor.batches)
    step === nothing && refuse(:argument, "there are no minibatches, or their iterator cannot start again")
    return move_to!(cursor, step)
end

function advance!(cursor::Cursor)
    step = iterate(cursor.batches, cursor.position)
    step === nothing ? rewind!(cursor) : move_to!(cursor, step)
    return step !== nothing
end

function jump!(cursor::Cursor, index::Int)
    step = iterate(cursor.batches)
    for _ in 2:index
        step = iterate(cursor.batches, step[2])
    end
    return move_to!(cursor, step)
end

"What `BrikiNLPModel` wraps, with the same arguments. It serves `objective`, `objective!` and `hessian_product!`."
mutable struct Problem
    const model::Any
    const loss_f::Any
    const parameters::Vector{Tensor}
    const buffers::Vector{Tensor}
    const train::Cursor
    const test::Cursor
    const context::Context # with a generator of its own, so that dropout can repeat its draws
    seed::Int
    lowest::Float64 # loss on this minibatch
end

function Problem(model, train, test = train; loss_f = logitcrossentropy)
    trained = require_parameters(model; replaceable = true)
    T, place = eltype(trained[1]), device(trained[1])
    T in (Float32, Float64) && all(each -> eltype(each) === T, trained) ||
        refuse(:type, "the parameters must be all Float32 or all Float64. Convert the model with f32 or f64")
    buffers = Tensor[tensor for own in cores(model) for (_, tensor) in own.buffers]
    problem = Problem(model, loss_f, trained, buffers, Cursor(train, place), Cursor(test, place), Context(C_NULL), 0, Inf)
    return start_minibatch!(problem)
end

draw_below(limit::Integer) = only(call("randint"; high = limit, device = "cpu"))::Int

function start_minibatch!(problem::Problem)
    problem.seed, problem.lowest = draw_below(1 << 31), Inf
    return problem
end

"Calls `f` with the loss and the prediction at `w`, and gives the loss."
function evaluate(f, problem::Problem, w::AbstractVector)
    modes = [name => mode(name) for name in (:tf32, :winograd, :workspace_limit)]
    return with_context(problem.context) do
        # Without :grad other kernels would run, which round differently, and a line search compares values of both kinds.
        foreach(setting -> mode!(setting...), [modes; :grad => true; :deterministic => true])
        set_flat!(problem.parameters, w)
        seed!(problem.seed)
        before, (x, y), improved = copy.(problem.buffers), problem.train.current, false
        try
            prediction, _ = differentiating(() -> problem.model(x))
            loss, _ = differentiating(() -> problem.loss_f(prediction, y))
            loss isa Tensor || refuse(:type, "loss_f must give a tensor, not a ", typeof(loss))
            value = only(loss)
            f(loss, prediction)
            improved = value < problem.lowest
            improved && (problem.lowest = value)
            return value
        finally
            # Running statistics follow the descent, but not the trial points that a solver will reject.
            improved || foreach(copyto!, problem.buffers, before)
        end
    end
end

function require_length(problem::Problem, vectors::AbstractVector...)
    count = sum(length, problem.parameters)
    for vector in vectors
        length(vector) == count || refuse(:shape, "a vector has ", length(vector), " elements, but the model has ", count, " parameters")
    end
end

"The lower and upper bounds as vectors like the variables."
function bounds(problem::Problem, lower, upper)
    T, count = eltype(problem.parameters[1]), sum(length, problem.parameters)
    lvar, uvar = (bound isa Real ? fill(T(bound), count) : Vector{T}(bound) for bound in (lower, upper))
    require_length(problem, lvar, uvar)
    crossed = findfirst(.!(lvar .<= uvar))
    crossed === nothing || refuse(:argument, "variable ", crossed, " has lvar = ", lvar[crossed], " and uvar = ", uvar[crossed])
    return lvar, uvar
end

"The loss at `w`."
objective(problem::Problem, w::AbstractVector) = evaluate(Returns(nothing), problem, w)

"The loss at `w`, with its gradient in `g`."
function objective!(problem::Problem, w::AbstractVector, g::AbstractVector)
    require_length(problem, w, g)
    return evaluate((loss, _) -> copyto!(g, flat(gradients(loss, nothing, problem.parameters, 0))), problem, w)
end

"The Hessian at `w` times `v`, in `product`: exactly, as the gradient of the gradient along `v`."
function hessian_product!(problem::Problem, w::AbstractVector, v::AbstractVector, product::AbstractVector)
    require_length(problem, w, v, product)
    evaluate(problem, w) do loss, _
        slope = flat(gradients(loss, nothing, problem.parameters, RETAIN_GRAPH | CREATE_GRAPH))
        copyto!(product, flat(gradients(slope, convert(AbstractVector{eltype(slope)}, v), problem.parameters, 0)))
    end
    return product
end

set_vars!(problem::Problem, w::Union{AbstractVector,Tensor}) = (set_flat!(problem.parameters, w); problem)
vector_params(problem::Problem) = vector_params(problem.parameters)

"Moves to the next training minibatch. After the last it goes back to the first, and gives `false`."
minibatch_next_train!(problem::Problem) = advance!(start_minibatch!(problem).train)

"Like [`minibatch_next_train!`](@ref), for the test minibatch."
minibatch_next_test!(problem::Problem) = advance!(problem.test)

"Moves to a training minibatch that the library's generator picks."
function minibatch_random_train!(problem::Problem)
    jump!(start_minibatch!(problem).train, draw_below(length(problem.train.batches)) + 1)
    return nothing
end

"Goes back to the first training minibatch."
reset_minibatch_train!(problem::Problem) = (rewind!(start_minibatch!(problem).train); nothing)

"Goes back to the first test minibatch."
reset_minibatch_test!(problem::Problem) = (rewind!(problem.test); nothing)

"""
    accuracy(nlp; minibatch = false)
    accuracy(model, batches)

The share of samples whose highest score is at their label, in test mode: of all test data, or of the current test minibatch.
"""
accuracy(problem::Problem; minibatch::Bool = false) = accuracy(problem.model, minibatch ? [problem.test.current] : problem.test.batches)

function accuracy(@nospecialize(model), batches)
    place = device_of_arguments(Any[model])
    return evaluating(model) do
        right = total = 0
        for batch in batches
            x, y = on_device(batch, place)
            guesses = onecold(model(x)::Tensor)
            wanted = ndims(y) > ndims(guesses) ? onecold(y) : y
            require_same_size(accuracy, guesses, wanted)
            right, total = right + only(count(guesses .== wanted)), total + length(wanted)
        end
        right / total
    end
end
