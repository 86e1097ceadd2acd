# Reading images at computed places, and their windows as columns, with NNlib's conventions where it has them.

"""
    grid_sample(x, grid; padding_mode = :zeros, mode = :bilinear, align_corners = true)

Interpolates `x` of size (width, height, channels, batch) at the points of `grid`, of size (2, w, h, batch), and likewise in
three dimensions. Coordinates run from -1 to 1. `padding_mode` may also be `:border` or `:reflection`, and `mode` `:nearest`
or `:bicubic`.
"""
function grid_sample(x::Data, grid::Data; padding_mode = :zeros, mode = :bilinear, align_corners::Bool = true)
    return like_inputs(call("grid_sample", x, grid; padding_mode, mode, align_corners), x, grid)
end

"""
    affine_grid(theta, size; align_corners = true)

The grid for images of `size` (width, height, channels, batch), whose point `p` is `theta[:, :, n]' * [p; 1]`.
"""
function affine_grid(theta::Data, size::Tuple; align_corners::Bool = true)
    return like_inputs(call("affine_grid", theta; size = reverse(size), align_corners), theta)
end

"Reverses the taps of each channel, in columns of size (windows, taps * channels, batch)."
function reverse_taps(columns::Data, taps::Integer)
    by_channel = call("reshape", columns; shape = (size(columns, 3), size(columns, 2) ÷ taps, taps, size(columns, 1)))
    return call("reshape", call("flip", by_channel; dims = 2); shape = reverse(size(columns)))
end

"The window in the size of a convolution's weight, which may lack the channels."
function leading_window(kernel_size::Tuple, spatial::Integer)
    1 <= spatial <= length(kernel_size) ||
        refuse(:shape, "the kernel size ", kernel_size, " does not fit an image with ", spatial, " spatial dimensions")
    return Int[kernel_size[1:spatial]...]
end

"""
    unfold(x, kernel_size; stride = 1, pad = 0, dilation = 1, flipped = true)

The windows that a convolution with a weight of size `kernel_size` reads, as (windows, taps * channels, batch). Unless
`flipped`, the taps are in reverse order.
"""
function unfold(x::Data, kernel_size::Tuple; flipped::Bool = true, options...)
    window = leading_window(kernel_size, ndims(x) - 2)
    columns = windowed("unfold", Any[x], window, push!(attributes(options), :kernel_size => window))
    return flipped ? columns : like_inputs(reverse_taps(columns, prod(window)), x)
end

"`fold(columns, size, kernel_size; stride = 1, pad = 0, dilation = 1, flipped = true)` is the adjoint of [`unfold`](@ref)."
function fold(columns::Data, image_size::Tuple, kernel_size::Tuple; flipped::Bool = true, options...)
    window = leading_window(kernel_size, length(image_size) - 2)
    ndims(columns) == 3 && size(columns)[2:3] == (prod(window) * image_size[end-1], image_size[end]) ||
        refuse(:shape, "columns of size ", size(columns), " do not fit an image of size ", image_size, " and the window ", window)
    settings = push!(attributes(options), :kernel_size => window, :output_size => image_size[1:end-2])
    flipped && return windowed("fold", Any[columns], window, settings)
    return like_inputs(windowed("fold", Any[reverse_taps(columns, prod(window))], window, settings), columns)
end

"""
    deform_conv(x, offset, weight, bias = nothing; mask = nothing, stride = 1, pad = 0, dilation = 1)

Like [`conv`](@ref) in two dimensions, with each tap moved and scaled. `offset` has size (w, h, 2 * taps * offset groups, batch),
and as in torchvision gives each tap's move along the height first. `mask` has half those channels.
"""
function deform_conv(x::Data, offset::Data, weight::Data, bias = nothing; mask = nothing, options...)
    inputs, settings = Any[x, offset, weight, bias, mask], translate(resolve_pad(attributes(options), window_of(weight)), 2)
    return like_inputs(run_op("deform_conv", inputs, settings, 1)[1], inputs...)
end
