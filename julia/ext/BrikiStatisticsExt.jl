module BrikiStatisticsExt

import Briki, Statistics
using Briki: Tensor, Traced, traced_or_number, untraced

Statistics.mean(tensor::Tensor; options...) = Briki.mean(tensor; options...)
Statistics.mean(f, tensor::Tensor; options...) = Briki.mean(f, tensor; options...)
Statistics.var(tensor::Tensor; options...) = Briki.var(tensor; options...)
Statistics.std(tensor::Tensor; options...) = Briki.std(tensor; options...)

Statistics.mean(x::Traced; options...) = traced_or_number(Briki.mean(untraced(x); options...))
Statistics.mean(f, x::Traced; options...) = Statistics.mean(f.(x); options...)
Statistics.std(x::Traced; options...) = sqrt.(Statistics.var(x; options...))

function Statistics.var(x::Traced; mean = nothing, corrected::Bool = true, dims = :)
    mean === nothing && return traced_or_number(Briki.var(untraced(x); corrected, dims))
    squares = sum(abs2, x .- mean; dims)
    return squares ./ (length(x) ÷ length(squares) - corrected)
end

end
