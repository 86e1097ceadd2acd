"Lets MLUtils collate tensors."
module BrikiMLUtilsExt

import MLUtils
using Briki: Tensor

MLUtils.batch(tensors::Vector{Tensor}) = stack(tensors)

end
