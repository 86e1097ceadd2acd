# Boxes, which are columns of (x1, y1, x2, y2), and other functions whose results' sizes depend on values.

"The positions that are true, as a tensor on the same device."
function Base.findall(mask::Tensor)
    eltype(mask) === Bool && ndims(mask) == 1 ||
        refuse(:type, "findall takes a vector of Bool, not a ", summary(mask), ". Use vec for linear positions")
    return from_one(call("flatten", call("nonzero", mask)))
end

"Keys on a new first dimension that are equal as `isequal` has it: NaN equals NaN, and 0.0 differs from -0.0."
function isequal_keys(x::Tensor)
    eltype(x) <: Integer && return x
    is_nan = call("isnan", x)
    return call("stack", call("where", is_nan, 0, x), call("where", is_nan, 0, call("sign", call("add", x, call("reciprocal", x)))); dim = -1)
end

function Base.unique(tensor::Tensor; dims = :)
    x, dim = dims isa Colon ? (vec(tensor), 0) : (tensor, axis(tensor, dims))
    return call("index_select", x, call_outputs("unique", 4, isequal_keys(x); dim, sorted = false)[4]; dim)
end

"`box_iou(a, b)[i, j]` is the intersection over union of the boxes `a[:, i]` and `b[:, j]`."
box_iou(a::Data, b::Data) = like_inputs(call("box_iou", b, a), a, b)

"""
    nms(boxes, scores, iou_threshold; groups = nothing, limit = nothing)

The positions, by falling score, of the boxes that overlap no better kept box of their group by more than the threshold.
At most `limit` of each group are kept.
"""
function nms(boxes::Data, scores::Data, iou_threshold::Real; groups = nothing, limit = nothing)
    return like_inputs(from_one(call("nms", boxes, scores, groups; iou_threshold, limit)), boxes, scores, groups)
end

"""
    roi_align(x, boxes, (width, height); spatial_scale = 1, sampling_ratio = -1, aligned = false)

Pools each box into bins, and gives (width, height, channels, boxes). A box is a column of (image, x1, y1, x2, y2), whose image
counts from 1, and whose corners are measured from 0 as in torchvision.
"""
function roi_align(x::Data, boxes::Data, bins::Union{Integer,Tuple}; options...)
    ndims(boxes) == 2 && size(boxes, 1) == 5 || refuse(:shape, "boxes must have size (5, count), not ", size(boxes))
    from_zero = call("sub", as_tensor(boxes, device_among(Any[x, boxes])), Int8[1, 0, 0, 0, 0])
    return like_inputs(call("roi_align", x, from_zero; output_size = bins isa Tuple ? reverse(bins) : bins, options...), x, boxes)
end
