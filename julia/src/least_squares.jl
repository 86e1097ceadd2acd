# A network's residuals as a function of one flat vector, with exact products of their Jacobian.

"""
    BrikiNLSModel(model, train, test = train; residual_f = -, lvar = -Inf, uvar = Inf)

The `AbstractNLSModel` whose residual is `residual_f(model(x), y)` on the current minibatch, as a vector. It is otherwise like
[`BrikiNLPModel`](@ref), and needs `using NLPModels`.
"""
BrikiNLSModel = needs_nlpmodels

struct HalfSumOfSquares
    residual_f::Any
end

(loss::HalfSumOfSquares)(prediction, y) = sum(abs2, residual_of(loss, prediction, y)) / 2

function residual_of(loss::HalfSumOfSquares, prediction, y)
    residual = loss.residual_f(prediction, y)
    residual isa Tensor || refuse(:type, "residual_f must give a tensor, not a ", typeof(residual))
    return vec(residual)
end

"A `Problem` whose loss is half the sum of the squared residuals. It also serves `residual`, `jacobian_product!` and `transposed_product!`."
least_squares(model, train, test = train; residual_f = -) = Problem(model, train, test; loss_f = HalfSumOfSquares(residual_f))

"What `f` makes of the residual at `w`, as an array."
function from_residual(f, problem::Problem, w::AbstractVector, count::Union{Int,Nothing} = nothing)
    problem.loss_f isa HalfSumOfSquares || refuse(:argument, "this problem has no residual. Make it with Briki.least_squares")
    found = Ref{Any}()
    evaluate(problem, w) do _, prediction
        residual = residual_of(problem.loss_f, prediction, problem.train.current[2])
        count in (nothing, length(residual)) || refuse(:shape, "this minibatch has ", length(residual), " residuals, but the vector has ",
                                                       count, " elements. All minibatches must have the same size")
        found[] = read_values(f(residual))
    end
    return found[]
end

residual(problem::Problem, w::AbstractVector) = from_residual(identity, problem, w)
residual!(problem::Problem, w::AbstractVector, values::AbstractVector) = copyto!(values, from_residual(identity, problem, w, length(values)))

"The transposed Jacobian at `w` times `u`, in `product`."
function transposed_product!(problem::Problem, w::AbstractVector, u::AbstractVector, product::AbstractVector)
    require_length(problem, w, product)
    pulled(residual) = flat(gradients(residual, convert(AbstractVector{eltype(residual)}, u), problem.parameters, 0))
    return copyto!(product, from_residual(pulled, problem, w, length(u)))
end

"The Jacobian at `w` times `v`, in `product`. The transposed product is linear in `u`, so its gradient along `v` is this one."
function jacobian_product!(problem::Problem, w::AbstractVector, v::AbstractVector, product::AbstractVector)
    require_length(problem, w, v)
    values = from_residual(problem, w, length(product)) do residual
        u = requires_grad!(zeros(device(residual), eltype(residual), size(residual)))
        pulled = flat(gradients(residual, u, problem.parameters, RETAIN_GRAPH | CREATE_GRAPH))
        only(gradients(pulled, convert(AbstractVector{eltype(pulled)}, v), [u], 0))
    end
    return copyto!(product, values)
end
