"Presents a `Briki.Problem` to the solvers of JuliaSmoothOptimizers."
module BrikiNLPModelsExt

import Briki
using NLPModels: NLPModels, AbstractNLPModel, AbstractNLSModel, Counters, NLPModelMeta, NLSCounters, NLSMeta, increment!

struct BrikiNLPModel{T} <: AbstractNLPModel{T,Vector{T}}
    meta::NLPModelMeta{T,Vector{T}}
    counters::Counters
    problem::Briki.Problem
end

struct BrikiNLSModel{T} <: AbstractNLSModel{T,Vector{T}}
    meta::NLPModelMeta{T,Vector{T}}
    nls_meta::NLSMeta{T,Vector{T}}
    counters::NLSCounters
    problem::Briki.Problem
end

const Model{T} = Union{BrikiNLPModel{T},BrikiNLSModel{T}}

function __init__()
    Briki.BrikiNLPModel, Briki.BrikiNLSModel = BrikiNLPModel, BrikiNLSModel
    return nothing
end

function meta_of(problem::Briki.Problem, lower, upper)
    x0 = Briki.vector_params(problem)
    lvar, uvar = Briki.bounds(problem, lower, upper)
    return NLPModelMeta(length(x0); x0, lvar, uvar, hess_available = false, nnzh = 0, name = "Briki")
end

function BrikiNLPModel(model, train, test = train; lvar = -Inf, uvar = Inf, options...)
    problem = Briki.Problem(model, train, test; options...)
    return BrikiNLPModel(meta_of(problem, lvar, uvar), Counters(), problem)
end

function BrikiNLSModel(model, train, test = train; lvar = -Inf, uvar = Inf, options...)
    problem = Briki.least_squares(model, train, test; options...)
    meta = meta_of(problem, lvar, uvar)
    count = length(Briki.residual(problem, meta.x0))
    nls_meta = NLSMeta(count, meta.nvar; meta.x0, nnzj = 0, nnzh = 0, jac_residual_available = false, hess_residual_available = false,
                       hprod_residual_available = false)
    return BrikiNLSModel(meta, nls_meta, NLSCounters(), problem)
end

function NLPModels.obj(nlp::BrikiNLPModel{T}, w::AbstractVector) where {T}
    increment!(nlp, :neval_obj)
    return T(Briki.objective(nlp.problem, w))
end

function NLPModels.grad!(nlp::BrikiNLPModel, w::AbstractVector, g::AbstractVector)
    increment!(nlp, :neval_grad)
    Briki.objective!(nlp.problem, w, g)
    return g
end

function NLPModels.objgrad!(nlp::BrikiNLPModel{T}, w::AbstractVector, g::AbstractVector) where {T}
    increment!(nlp, :neval_obj)
    increment!(nlp, :neval_grad)
    return T(Briki.objective!(nlp.problem, w, g)), g
end

# There are no constraints, so the multipliers are empty. NLPModels derives the form without them.
function NLPModels.hprod!(nlp::Model, w::AbstractVector, ::AbstractVector, v::AbstractVector, product::AbstractVector;
                          obj_weight::Real = 1)
    increment!(nlp, :neval_hprod)
    return Briki.hessian_product!(nlp.problem, w, v, product) .*= obj_weight
end

function NLPModels.residual!(nls::BrikiNLSModel, w::AbstractVector, values::AbstractVector)
    increment!(nls, :neval_residual)
    return Briki.residual!(nls.problem, w, values)
end

function NLPModels.jprod_residual!(nls::BrikiNLSModel, w::AbstractVector, v::AbstractVector, product::AbstractVector)
    increment!(nls, :neval_jprod_residual)
    return Briki.jacobian_product!(nls.problem, w, v, product)
end

function NLPModels.jtprod_residual!(nls::BrikiNLSModel, w::AbstractVector, u::AbstractVector, product::AbstractVector)
    increment!(nls, :neval_jtprod_residual)
    return Briki.transposed_product!(nls.problem, w, u, product)
end

Briki.set_vars!(nlp::Model, w::Union{AbstractVector,Briki.Tensor}) = (Briki.set_vars!(nlp.problem, w); nlp)

for f in (:vector_params, :accuracy, :minibatch_next_train!, :minibatch_next_test!, :minibatch_random_train!,
          :reset_minibatch_train!, :reset_minibatch_test!)
    @eval Briki.$f(nlp::Model; options...) = Briki.$f(nlp.problem; options...)
end

end
