module BrikiStatisticsExt

import Briki, Statistics
using Briki: Tensor

Statistics.mean(tensor::Tensor; options...) = Briki.mean(tensor; options...)
Statistics.mean(f, tensor::Tensor; options...) = Briki.mean(f, tensor; options...)
Statistics.var(tensor::Tensor; options...) = Briki.var(tensor; options...)
Statistics.std(tensor::Tensor; options...) = Briki.std(tensor; options...)

end
