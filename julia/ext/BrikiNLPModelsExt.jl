"Presents a `Briki.Problem` to the solvers of JuliaSmoothOptimizers."
module BrikiNLPModelsExt

import Briki
using NLPModels: NLPModels, AbstractNLPModel, Counters, NLPModelMeta, increment!

struct Model{T} <: AbstractNLPModel{T,Vector{T}}
    meta::NLPModelMeta{T,Vector{T}}
    counters::Counters
    problem::Briki.Problem
end

function Briki.BrikiNLPModel(model, train, test; options...)
    problem = Briki.Problem(model, train, test; options...)
    x0 = Briki.vector_params(problem)
    return Model(NLPModelMeta(length(x0); x0, hess_available = false, nnzh = 0, name = "Briki"), Counters(), problem)
end

function NLPModels.obj(nlp::Model{T}, w::AbstractVector) where {T}
    increment!(nlp, :neval_obj)
    return T(Briki.objective(nlp.problem, w))
end

function NLPModels.grad!(nlp::Model, w::AbstractVector, g::AbstractVector)
    increment!(nlp, :neval_grad)
    Briki.objective!(nlp.problem, w, g)
    return g
end

function NLPModels.objgrad!(nlp::Model{T}, w::AbstractVector, g::AbstractVector) where {T}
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

Briki.set_vars!(nlp::Model, w::Union{AbstractVector,Briki.Tensor}) = (Briki.set_vars!(nlp.problem, w); nlp)

for f in (:vector_params, :accuracy, :minibatch_next_train!, :minibatch_next_test!, :minibatch_random_train!,
          :reset_minibatch_train!, :reset_minibatch_test!)
    @eval Briki.$f(nlp::Model; options...) = Briki.$f(nlp.problem; options...)
end

end
