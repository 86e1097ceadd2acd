"Makes a tensor a data set for MLUtils: as in an array, its observations lie along the last dimension."
module BrikiMLCoreExt

import MLCore
using Briki: Tensor

MLCore.numobs(tensor::Tensor) = ndims(tensor) == 0 ? 1 : size(tensor, ndims(tensor))
MLCore.getobs(tensor::Tensor, indices) = tensor[ntuple(_ -> :, max(ndims(tensor) - 1, 0))..., indices]

end
